import type { TranslationBundle } from '@jupyterlab/translation';

import type { IJobsClient, ILogChunk, LogStream } from '../tokens';
import { LogLines } from './lines';
import { StreamParser } from './parser';

const TAIL_BYTES = 128 * 1024;
const PAGE_BYTES = 256 * 1024;

/** Reading more than this would only push it through the lines held. */
const MAX_BEHIND_BYTES = 4 * PAGE_BYTES;

const PLAIN = '0';
const GREY = '0;90';
const MARK_STYLE = '\x1b[0;3;90m';

/** Reads one job's log into lines, from its tail on, a page at a time. */
export class LogReader {
  readonly lines = new LogLines();

  constructor(
    readonly jobId: string,
    private readonly _client: IJobsClient,
    private readonly _trans: TranslationBundle
  ) {}

  /** Whether the log had more after the last page read. */
  get isBehind(): boolean {
    return this._behind > 0;
  }

  /** Whether the lines lack some of what came before their end. */
  get isPartial(): boolean {
    return this._hasSkipped || this.lines.start > 0;
  }

  /** A failure changes nothing, so a retry loses and repeats no line. */
  async readPage(): Promise<void> {
    const from =
      this._cursor === null || this._behind > MAX_BEHIND_BYTES
        ? { tail_bytes: TAIL_BYTES }
        : { cursor: this._cursor };
    const query = { ...from, limit: PAGE_BYTES };
    const page = await this._client.readLog(this.jobId, query);
    page.chunks.forEach(chunk => this._add(chunk));
    this.lines.trim();
    this._cursor = page.cursor;
    this._behind = page.behind;
  }

  private _add({ stream, offset, bytes }: ILogChunk): void {
    let start = 0;
    if (offset > this._offset) {
      // After a jump the first line is a fragment, perhaps of an escape sequence.
      start = bytes.findIndex(byte => byte === 0x0a || byte === 0x0d) + 1;
      this._markGap(offset + start - this._offset);
    }
    if (stream !== this._lastStream) {
      if (stream === 'system' || stream === 'rich') {
        // Keeps the bar that shows how far a failed or killed job had come.
        this.lines.freshLine();
      } else {
        this.lines.handOver();
      }
    }
    let parser = this._parsers.get(stream);
    if (!parser) {
      parser = new StreamParser(this.lines, stream === 'system' ? GREY : PLAIN);
      this._parsers.set(stream, parser);
    }
    parser.feed(bytes.subarray(start));
    this._lastStream = stream;
    this._offset = offset + bytes.length;
  }

  private _markGap(bytes: number): void {
    const kilobytes = Math.ceil(bytes / 1000).toLocaleString();
    const mark = this._trans.__('··· %1 kB skipped ···', kilobytes);
    this.lines.freshLine();
    this.lines.write(mark, MARK_STYLE);
    this.lines.lineFeed();
    this._parsers.clear();
    this._hasSkipped = true;
  }

  private readonly _parsers = new Map<LogStream, StreamParser>();
  private _behind = 0;
  private _cursor: string | null = null;
  private _hasSkipped = false;
  private _lastStream: LogStream | null = null;
  private _offset = 0;
}
