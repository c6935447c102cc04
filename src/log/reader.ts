import type { ILogChunk, ILogPage, ILogSource, LogStream } from '../api';
import type { JobsClient } from '../client';
import { LogLines } from './lines';
import { StreamParser } from './parser';

const OPENING_LINES = 1000;
const OPENING_BYTES = 256 * 1024;
const SYSTEM_STYLE = 'color:var(--jp-content-font-color2);font-style:italic';
const LINE_FEED = 0x0a;

/** A window on a log, which opens anywhere and moves forwards. */
export class LogReader {
  readonly lines = new LogLines();

  /**
   * With the lines before an offset, or before the end of the log. `reach` is
   * how many times the usual amount to read, since redrawn bars leave few lines.
   */
  static async open(
    client: JobsClient,
    source: ILogSource,
    end: number | undefined,
    reach: number
  ): Promise<LogReader> {
    const page = await client.readLog(source, {
      tail_lines: reach * OPENING_LINES,
      tail_bytes: reach * OPENING_BYTES,
      end
    });
    const reader = new LogReader(client, source, page.skipped > 0, reach);
    reader._add(page);
    return reader;
  }

  private constructor(
    private readonly _client: JobsClient,
    private readonly _source: ILogSource,
    private readonly _hasSkipped: boolean,
    readonly reach: number
  ) {}

  /** How many bytes of the log followed the last page that was read. */
  behind = 0;

  get hasEarlier(): boolean {
    return this._hasSkipped || this.lines.start > 0;
  }

  /** A failure changes nothing, so a retry loses and repeats no line. */
  async readOn(limit: number): Promise<void> {
    const query = { cursor: this._cursor, limit };
    this._add(await this._client.readLog(this._source, query));
  }

  private _add(page: ILogPage): void {
    page.chunks.forEach(chunk => this._addChunk(chunk));
    this._cursor = page.cursor;
    this.behind = page.behind;
  }

  private _addChunk({ stream, offset, time, bytes }: ILogChunk): void {
    if (stream !== this._lastStream) {
      if (stream === 'system' || stream === 'rich') {
        // Keeps the bar that shows how far a failed or killed job had come.
        this.lines.freshLine();
      } else {
        this.lines.handOver();
      }
    }
    this._lastStream = stream;
    this._time = time ?? this._time;
    let parser = this._parsers.get(stream);
    if (!parser) {
      const style = stream === 'system' ? SYSTEM_STYLE : '';
      parser = new StreamParser(this.lines, style);
      this._parsers.set(stream, parser);
    }
    for (let at = 0; at < bytes.length;) {
      const end = bytes.indexOf(LINE_FEED, at) + 1 || bytes.length;
      this.lines.stamp(offset + at, this._time);
      parser.feed(bytes.subarray(at, end));
      at = end;
    }
  }

  private readonly _parsers = new Map<LogStream, StreamParser>();
  private _cursor = '';
  private _lastStream: LogStream | null = null;
  private _time: number | null = null;
}
