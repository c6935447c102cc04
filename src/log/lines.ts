/** The text model of a log: styled lines that control characters can edit. */

const MAX_LINES = 5_000;
const MAX_CHARACTERS = 2_000_000;

/** Longer lines are split, so that redrawing one stays cheap. */
const MAX_LINE_LENGTH = 20_000;

/** How many lines a progress display may move up to redraw itself. */
const MAX_CURSOR_UP = 100;

interface ISpan {
  style: string;
  text: string;
}

export interface ILine {
  spans: ISpan[];
  /** The number of characters in its text and its styles. */
  length: number;
  /** Where it begins in the log, and when it was last written to. */
  offset: number | null;
  time: number | null;
}

function emptyLine(): ILine {
  return { spans: [], length: 0, offset: null, time: null };
}

export function textOf(line: ILine): string {
  return line.spans.map(span => span.text).join('');
}

/**
 * A window of lines of a log, with a cursor that moves by whole lines.
 *
 * A terminal moves its cursor by screen rows, so a progress bar that wraps in a
 * narrow panel would leave copies behind. Here lines are wrapped only when they
 * are drawn.
 */
export class LogLines {
  /** The number of the first line still held. */
  get start(): number {
    return this._start;
  }

  get isEmpty(): boolean {
    return this._lines.every(line => line.length === 0);
  }

  at(number: number): ILine | undefined {
    return this._lines[number - this._start];
  }

  /**
   * The lines from this number on, without a last line that is still unwritten.
   */
  from(number: number): ILine[] {
    const lines = this._lines.slice(number - this._start);
    return lines.at(-1)?.offset === null ? lines.slice(0, -1) : lines;
  }

  /** The number of the line that holds an offset, or else of the nearest. */
  numberAt(offset: number): number {
    const next = this._lines.findIndex(
      line => (line.offset ?? Infinity) >= offset
    );
    const index = next < 0 ? this._lines.length : next;
    const isExact = this._lines[index]?.offset === offset;
    return this._start + Math.max(0, isExact ? index : index - 1);
  }

  /** Whether a byte offset of the log lies within these lines. */
  contains(offset: number): boolean {
    return (
      (this._lines[0]?.offset ?? Infinity) <= offset && offset <= this._offset
    );
  }

  /** Set the byte offset and the time of the text that is written next. */
  setPosition(offset: number, time: number | null): void {
    [this._offset, this._time] = [offset, time];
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
    if (this._lines[this._row]?.offset === null) {
      this._append('', '');
    }
    this._row += 1;
    this._beginLine();
    if (this._row === this._lines.length) {
      this._lines.push(emptyLine());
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
   * Prepare for text from another stream. stdout and stderr are not ordered
   * with each other, so text may arrive before a progress bar has cleared its
   * line. The bar is erased here, and redraws itself later.
   */
  switchStream(): void {
    if (this._isRedrawn) {
      this.eraseLine();
      this._beginLine();
    } else {
      this.freshLine();
    }
  }

  moveBy(lines: number): void {
    const last = this._lines.length - 1;
    const first = Math.max(0, last - MAX_CURSOR_UP);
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

  /** Drop the oldest lines down to the limits, but none from `keptFrom` on. */
  trim(keptFrom: number): void {
    let characters = this._lines.reduce((sum, line) => sum + line.length, 0);
    let count = 0;
    for (const line of this._lines) {
      const linesLeft = this._lines.length - count;
      const fits = linesLeft <= MAX_LINES && characters <= MAX_CHARACTERS;
      if (fits || this._start + count >= keptFrom) {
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
    line.offset ??= this._offset;
    line.time = this._time;
    this._atLineStart = false;
  }

  /** Return the cursor's line, and mark it as changed. */
  private _edit(): ILine {
    this._firstChange = Math.min(this._firstChange, this._start + this._row);
    return (this._lines[this._row] ??= emptyLine());
  }

  private readonly _lines: ILine[] = [emptyLine()];
  private _atLineStart = true;
  private _firstChange = 0;
  private _hasReturned = false;
  private _isRedrawn = false;
  private _offset = 0;
  private _row = 0;
  private _start = 0;
  private _time: number | null = null;
}
