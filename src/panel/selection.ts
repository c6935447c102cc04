import { Signal } from '@lumino/signaling';

import { newestFirst } from '../job';
import type { IJobChange, IJobsModel } from '../tokens';
import type { JobListing } from './listing';

/** The rows that are selected. It follows the newest job until the user chooses. */
export class JobSelection {
  readonly changed = new Signal<this, void>(this);

  constructor(
    private readonly _model: IJobsModel,
    private readonly _listing: JobListing
  ) {
    _listing.changed.connect(() => this._onListChanged());
    _model.jobChanged.connect((_, change) => this._followRestart(change));
  }

  ids: readonly string[] = [];
  /** The row that the keyboard is on. */
  cursor: string | null = null;

  select(id: string): void {
    this._pivot = id;
    this._choose([id], id);
  }

  toggle(id: string): void {
    const others = this.ids.filter(other => other !== id);
    this._pivot = id;
    this._choose(
      others.length < this.ids.length ? others : [...others, id],
      id
    );
  }

  extendTo(id: string): void {
    const all = this._listing.jobs.map(job => job.id);
    const end = all.indexOf(id);
    const pivot = all.indexOf(this._pivot ?? id);
    const start = pivot < 0 ? end : pivot;
    this._choose(all.slice(Math.min(start, end), Math.max(start, end) + 1), id);
  }

  selectAll(): void {
    this._choose(
      this._listing.jobs.map(job => job.id),
      this.cursor
    );
  }

  moveCursor(id: string): void {
    this._choose(this.ids, id);
  }

  private _choose(ids: readonly string[], cursor: string | null): void {
    this._isChosen = true;
    this._set(ids, cursor);
  }

  private _set(ids: readonly string[], cursor: string | null): void {
    if (cursor !== this.cursor || ids.join() !== this.ids.join()) {
      [this.ids, this.cursor] = [ids, cursor];
      this.changed.emit();
    }
  }

  private _onListChanged(): void {
    const { jobs } = this._listing;
    // Of several, none may be out of sight when they are killed or deleted.
    const listed = new Set(
      this.ids.length > 1 ? jobs.map(job => job.id) : this.ids
    );
    const left = this.ids.filter(
      id => listed.has(id) && this._model.get(id) !== null
    );
    this._isChosen &&= left.length > 0 || this.ids.length === 0;
    if (this._isChosen) {
      this._set(left, this.cursor);
      return;
    }
    const newest = jobs.reduce<(typeof jobs)[number] | undefined>(
      (best, job) => (best && newestFirst(best, job) <= 0 ? best : job),
      undefined
    );
    this._pivot = newest?.id ?? null;
    this._set(newest ? [newest.id] : [], this._pivot);
  }

  private _followRestart({ job, before }: IJobChange): void {
    const child = job.children.at(-1);
    const isRestarted = before && job.children.length > before.children.length;
    if (child && isRestarted && this._isChosen && this.ids.join() === job.id) {
      this.select(child);
    }
  }

  private _isChosen = false;
  private _pivot: string | null = null;
}
