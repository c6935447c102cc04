/** Browser actions: focus, the clipboard, downloads and new tabs. */

import { Clipboard, Notification } from '@jupyterlab/apputils';
import type { TranslationBundle } from '@jupyterlab/translation';
import type { Widget } from '@lumino/widgets';

const TIMEOUT_MS = 2000;

/**
 * Focus an element of a widget once React has rendered it, which is some frames
 * after the widget is shown.
 */
export async function focusWhenDrawn(
  widget: Widget,
  selector: string,
  { unlessFocusMoved = false } = {}
): Promise<void> {
  const deadline = performance.now() + TIMEOUT_MS;
  const before = document.activeElement;
  while (performance.now() < deadline) {
    await new Promise(requestAnimationFrame);
    const focused = document.activeElement;
    const hasMoved =
      widget.node.contains(focused) ||
      (focused !== before && focused !== document.body);
    if (unlessFocusMoved && hasMoved) {
      return;
    }
    const target = widget.node.querySelector<HTMLElement>(selector);
    if (target?.offsetParent) {
      target.focus();
      return;
    }
  }
}

/** Copy text to the clipboard, and say so. */
export function copy(text: string, trans: TranslationBundle): void {
  Clipboard.copyToSystem(text);
  Notification.success(trans.__('Copied.'), { autoClose: 1500 });
}

/** Download through a link, which the browser streams to disk at any size. */
export function download(url: string, name = ''): void {
  const link = document.createElement('a');
  link.href = url;
  link.download = name;
  link.click();
}

/** Open a URL in a new tab. False if the browser blocked it. */
export function openTab(url: string): boolean {
  // With `noopener`, this would return null whether or not the tab opened.
  const tab = window.open(url);
  if (tab) {
    tab.opener = null;
  }
  return tab !== null;
}
