import type { Widget } from '@lumino/widgets';

const PATIENCE_MS = 2000;

/** React draws a widget some frames after it is shown. */
export async function focusWhenDrawn(
  widget: Widget,
  selector: string,
  { unlessTaken = false } = {}
): Promise<void> {
  const deadline = performance.now() + PATIENCE_MS;
  const before = document.activeElement;
  while (performance.now() < deadline) {
    await new Promise(requestAnimationFrame);
    const focused = document.activeElement;
    const isTaken =
      widget.node.contains(focused) ||
      (focused !== before && focused !== document.body);
    if (unlessTaken && isTaken) {
      return;
    }
    const target = widget.node.querySelector<HTMLElement>(selector);
    if (target?.offsetParent) {
      target.focus();
      return;
    }
  }
}
