import type { IThemeManager } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';

import { isNotFound, messageOf } from '../client';
import type { IJobsContext } from '../components/context';
import { isLive } from '../job';
import { LogReader } from '../log/reader';
import type { LogScreen } from '../log/screen';
import type { IJob } from '../tokens';

/** However fast a job prints, its log is asked for no more often than this. */
const MIN_PULL_INTERVAL_MS = 50;

/** Follows the tail of a job's log for as long as it is visible. */
export class LogView extends Widget {
  constructor(
    private readonly _context: IJobsContext,
    themes: IThemeManager | null
  ) {
    super();
    this.addClass('jp-Jobs-log');
    this.hide();
    this._host.className = 'jp-Jobs-logScreen';
    this._note.className = 'jp-Jobs-logNote';
    this._note.setAttribute('role', 'status');
    this.node.append(this._note, this._host);

    _context.model.changed.connect(this._onModelChanged, this);
    _context.model.outputGrew.connect(this._onOutputGrew, this);
    themes?.themeChanged.connect(this._refit, this);
    // Unlike Lumino's messages, this also sees the text above us grow.
    this._resizeObserver.observe(this._host);
  }

  /** Show this job's log, or none. */
  follow(jobId: string | null): void {
    if (jobId === (this._reader?.jobId ?? null)) {
      return;
    }
    const { model, trans } = this._context;
    this._reader = jobId ? new LogReader(jobId, model.client, trans) : null;
    this._note.textContent = trans.__('Loading the log…');
    if (this._reader) {
      void this._screen?.paint(this._reader.lines);
    }
    this._onModelChanged();
    this._ring();
  }

  override dispose(): void {
    this._resizeObserver.disconnect();
    this._screen?.dispose();
    this._reader = null;
    super.dispose();
  }

  private _onModelChanged(): void {
    const { model } = this._context;
    const job = this._reader && model.get(this._reader.jobId);
    this.setHidden(job === null);
    // Reconnecting renews every job, so this also fetches what was missed.
    if (job !== this._job) {
      this._job = job;
      this._ring();
    }
  }

  private _onOutputGrew(_: unknown, jobId: string): void {
    if (jobId === this._reader?.jobId) {
      this._ring();
    }
  }

  private _refit(): void {
    if (this._isShown) {
      this._screen?.fit();
      void this._pull();
    }
  }

  private get _isShown(): boolean {
    return this._host.clientHeight > 0;
  }

  /** Note that there may be more to read. */
  private _ring(): void {
    this._isStale = true;
    void this._pull();
  }

  private async _pull(): Promise<void> {
    if (this._isPulling) {
      return;
    }
    this._isPulling = true;
    while (this._isStale && this._reader && this._job && this._isShown) {
      this._isStale = false;
      await Promise.all([
        this._showNextPage(this._reader),
        new Promise(resolve => setTimeout(resolve, MIN_PULL_INTERVAL_MS))
      ]);
    }
    this._isPulling = false;
  }

  private async _showNextPage(reader: LogReader): Promise<void> {
    const { model, trans } = this._context;
    try {
      const [screen] = await Promise.all([
        this._loadScreen(),
        reader.readPage()
      ]);
      if (reader === this._reader) {
        this._isStale ||= reader.isBehind;
        this._note.textContent = this._describe(reader);
        await screen.paint(reader.lines);
      }
    } catch (error) {
      // A lost connection and a deleted job have their own messages.
      const isExplained =
        model.connectionStatus !== 'connected' || isNotFound(error);
      if (reader === this._reader && !isExplained) {
        this._note.textContent = trans.__(
          'Could not read the log: %1',
          messageOf(error)
        );
      }
    }
  }

  private _describe(reader: LogReader): string {
    const { trans } = this._context;
    if (reader.isPartial) {
      return trans.__('This is the end of the log. Download it to see all.');
    }
    if (!reader.lines.isEmpty) {
      return '';
    }
    return this._job && isLive(this._job)
      ? trans.__('No output yet.')
      : trans.__('This job printed nothing.');
  }

  private async _loadScreen(): Promise<LogScreen> {
    const { LogScreen } = await import('../log/screen');
    const label = this._context.trans.__('Job log');
    return (this._screen ??= new LogScreen(this._host, label));
  }

  private readonly _host = document.createElement('div');
  private readonly _note = document.createElement('div');
  private readonly _resizeObserver = new ResizeObserver(() => this._refit());
  private _isPulling = false;
  private _isStale = false;
  private _job: IJob | null | undefined = null;
  private _reader: LogReader | null = null;
  private _screen: LogScreen | null = null;
}
