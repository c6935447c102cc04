const MAX_LINES = 5_000;
const MAX_CHARACTERS = 2_000_000;

/** A longer line goes on in the next, so that redrawing one stays cheap. */
const MAX_LINE_LENGTH = 20_000;

/** How far up a progress display may reach to redraw itself. */
const MAX_REACH = 100;

interface ISpan {
  style: string;
  text: string;
}

interface ILine {
  spans: ISpan[];
  /** Of the line as `render` writes it, styles included. */
  length: number;
}

/**
 * The last lines of a log, and a cursor that moves by whole lines.
 *
 * A terminal moves its cursor by rows, so a progress bar that wraps in a
 * narrow panel would leave a trail. Here wrapping does not exist yet.
 */
export class LogLines {
  /** The number of the first line still held. */
  get start(): number {
    return this._start;
  }

  /** The number after that of the last line. */
  get end(): number {
    return this._start + this._lines.length;
  }

  get isEmpty(): boolean {
    return this._lines.every(line => line.length === 0);
  }

  write(text: string, style: string): void {
    for (let at = 0; at < text.length; at += MAX_LINE_LENGTH) {
      if (this._atLineStart) {
        this.eraseLine();
      } else if (this._edit().length >= MAX_LINE_LENGTH) {
        this.freshLine();
      }
      this._append(text.slice(at, at + MAX_LINE_LENGTH), style);
      this._isRedrawn = this._hasReturned;
    }
  }

  lineFeed(): void {
    this._row += 1;
    this._beginLine();
    if (this._row === this._lines.length) {
      this._lines.push({ spans: [], length: 0 });
    }
  }

  /** Move to an empty line below all others. */
  freshLine(): void {
    this._row = this._lines.length - 1;
    if (this._edit().length > 0) {
      this.lineFeed();
    }
    this._beginLine();
  }

  /** The next text replaces the line. */
  carriageReturn(): void {
    this._atLineStart = this._hasReturned = true;
  }

  /**
   * Make way for another stream. Two pipes keep no order between them, so its
   * text may come before a progress bar has cleared itself. The bar will be back.
   */
  handOver(): void {
    if (this._isRedrawn) {
      this.eraseLine();
      this._beginLine();
    } else {
      this.freshLine();
    }
  }

  moveBy(lines: number): void {
    const last = this._lines.length - 1;
    const first = Math.max(0, last - MAX_REACH);
    this._row = Math.min(last, Math.max(first, this._row + lines));
  }

  backspace(): void {
    const line = this._edit();
    const span = line.spans.at(-1);
    if (span && !this._atLineStart) {
      span.text = span.text.slice(0, -1);
      line.length -= 1;
      if (span.text === '') {
        line.spans.pop();
        line.length -= span.style.length;
      }
    }
  }

  eraseLine(): void {
    Object.assign(this._edit(), { spans: [], length: 0 });
  }

  eraseToLineEnd(): void {
    if (this._atLineStart) {
      this.eraseLine();
    }
  }

  eraseToLogEnd(): void {
    this.eraseToLineEnd();
    this._edit();
    this._lines.length = this._row + 1;
  }

  /** Forget the oldest lines, down to the limits. */
  trim(): void {
    let characters = this._lines.reduce((sum, line) => sum + line.length, 0);
    let count = 0;
    for (const line of this._lines) {
      const linesLeft = this._lines.length - count;
      if (linesLeft <= MAX_LINES && characters <= MAX_CHARACTERS) {
        break;
      }
      characters -= line.length;
      count += 1;
    }
    this._lines.splice(0, count);
    this._start += count;
    this._row = Math.max(0, this._row - count);
  }

  /** The number of the first line changed since the last call, if any was. */
  takeFirstChange(): number {
    const first = this._firstChange;
    this._firstChange = Infinity;
    return first;
  }

  /** The lines from number `from` on, for a terminal. */
  render(from: number): string {
    return this._lines
      .slice(from - this._start)
      .map(line => line.spans.map(span => span.style + span.text).join(''))
      .join('\x1b[0m\r\n');
  }

  private _beginLine(): void {
    this._atLineStart = true;
    this._hasReturned = this._isRedrawn = false;
  }

  private _append(text: string, style: string): void {
    const line = this._edit();
    const span = line.spans.at(-1);
    if (span?.style === style) {
      span.text += text;
    } else {
      line.spans.push({ style, text });
      line.length += style.length;
    }
    line.length += text.length;
    this._atLineStart = false;
  }

  /** The cursor's line, noted as changed. */
  private _edit(): ILine {
    this._firstChange = Math.min(this._firstChange, this._start + this._row);
    return (this._lines[this._row] ??= { spans: [], length: 0 });
  }

  private readonly _lines: ILine[] = [{ spans: [], length: 0 }];
  private _atLineStart = true;
  private _firstChange = 0;
  private _hasReturned = false;
  private _isRedrawn = false;
  private _row = 0;
  private _start = 0;
}
