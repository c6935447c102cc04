import { FitAddon } from '@xterm/addon-fit';
import { type ITheme, Terminal } from '@xterm/xterm';
import '@xterm/xterm/css/xterm.css';

import type { LogLines } from './lines';

const SCROLLBACK_ROWS = 15_000;
const RESET_STYLE = '\x1b[0m';
const HIDE_CURSOR = '\x1b[?25l';
const ERASE_ALL = '\x1b[H\x1b[2J\x1b[3J';

/** The colours of ANSI text in a notebook's outputs. */
const PALETTE: ITheme = {
  black: '#3e424d',
  red: '#e75c58',
  green: '#00a250',
  yellow: '#ddb62b',
  blue: '#208ffb',
  magenta: '#d160c4',
  cyan: '#60c6c8',
  white: '#c5c1b4',
  brightBlack: '#757575',
  brightRed: '#b22b31',
  brightGreen: '#007427',
  brightYellow: '#b27d12',
  brightBlue: '#0065ca',
  brightMagenta: '#a03196',
  brightCyan: '#258f8f',
  brightWhite: '#a1a6b2'
};

/** Draws a log's lines with xterm.js. This module is loaded on first use. */
export class LogScreen {
  constructor(
    private readonly _host: HTMLElement,
    label: string
  ) {
    const terminal = this._terminal;
    terminal.loadAddon(this._fitAddon);
    terminal.attachCustomKeyEventHandler(event => {
      this._onKey(event);
      // The rest, Tab and copying among them, stay with the browser.
      return false;
    });
    terminal.open(_host);
    // xterm.js may measure the font anew after a fit, and tells nobody.
    terminal.onRender(() => {
      if (_host.clientHeight > 0) {
        this._resize();
      }
    });
    terminal.write(HIDE_CURSOR);
    terminal.textarea?.setAttribute('aria-label', label);
    this.fit();
  }

  dispose(): void {
    this._terminal.dispose();
  }

  /** Take the font, the colours and the size from the host. */
  fit(): void {
    const style = getComputedStyle(this._host);
    this._terminal.options = {
      fontFamily: style.fontFamily,
      fontSize: parseFloat(style.fontSize),
      theme: {
        ...PALETTE,
        background: style.backgroundColor,
        foreground: style.color,
        selectionBackground: '#208ffb55'
      }
    };
    this._resize();
  }

  /** Resolves once the screen shows the lines. */
  paint(lines: LogLines): Promise<void> {
    // Each painting starts from where the last one left the cursor.
    this._painting = this._painting.then(() =>
      this._paint(this._lines ?? lines)
    );
    if (lines !== this._lines) {
      this._lines = lines;
      this._paintedEnd = 0;
      this._terminal.clearSelection();
      this._terminal.scrollToBottom();
    }
    return this._painting;
  }

  private _resize(): void {
    const { cols } = this._terminal;
    this._fitAddon.fit();
    // xterm.js does not wrap the cursor's line anew, but cuts it.
    if (this._terminal.cols !== cols && this._lines) {
      this._paintedEnd = 0;
      void this.paint(this._lines);
    }
  }

  private async _paint(lines: LogLines): Promise<void> {
    const terminal = this._terminal;
    const { baseY, viewportY } = terminal.buffer.active;
    const from = Math.min(lines.takeFirstChange(), this._paintedEnd - 1);
    const row = from < lines.start ? null : this._screenRowOf(from);
    const data =
      row === null
        ? ERASE_ALL + lines.render(lines.start)
        : `\x1b[${row + 1}H\x1b[J${lines.render(from)}`;
    this._paintedEnd = lines.end;
    await new Promise<void>(done => terminal.write(data + RESET_STYLE, done));
    if (row === null) {
      terminal.scrollToLine(viewportY < baseY ? viewportY : SCROLLBACK_ROWS);
    }
  }

  /** Where a painted line starts, or null if the cursor cannot get there. */
  private _screenRowOf(line: number): number | null {
    const buffer = this._terminal.buffer.active;
    let current = this._paintedEnd;
    for (let row = buffer.cursorY; row >= 0; row--) {
      if (!buffer.getLine(buffer.baseY + row)?.isWrapped) {
        current -= 1;
        if (current === line) {
          return row;
        }
      }
    }
    return null;
  }

  private _onKey(event: KeyboardEvent): void {
    const terminal = this._terminal;
    const actions: Record<string, () => void> =
      event.ctrlKey || event.metaKey
        ? { a: () => terminal.selectAll() }
        : {
            ArrowUp: () => terminal.scrollLines(-1),
            ArrowDown: () => terminal.scrollLines(1),
            PageUp: () => terminal.scrollPages(-1),
            PageDown: () => terminal.scrollPages(1),
            Home: () => terminal.scrollToTop(),
            End: () => terminal.scrollToBottom()
          };
    const action = actions[event.key];
    if (action && event.type === 'keydown') {
      event.preventDefault();
      action();
    }
  }

  private readonly _fitAddon = new FitAddon();
  private readonly _terminal = new Terminal({
    disableStdin: true,
    lineHeight: 1.15,
    minimumContrastRatio: 4.5,
    screenReaderMode: true,
    scrollback: SCROLLBACK_ROWS
  });
  private _lines: LogLines | null = null;
  private _paintedEnd = 0;
  private _painting = Promise.resolve();
}
