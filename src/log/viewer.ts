import { Signal } from '@lumino/signaling';

import type { ILogSource } from '../api';
import { isNotFound, messageOf } from '../client';
import type { IJobsModel } from '../tokens';
import { LogLines } from './lines';
import { LogReader } from './reader';
import { type IAnchor, LogScreen } from './screen';

/** However fast a job prints, its log is asked for no more often than this. */
const MIN_PAUSE_MS = 50;
const FOLLOWING_BYTES = 128 * 1024;
const SCROLLING_BYTES = 16 * 1024;
const MOST_REACH = 64;

/** The next lines are fetched when fewer screens of them than this are left. */
const NEAR = 2;

export interface ILogState {
  readonly follows: boolean;
  readonly isEmpty: boolean | null;
  /** There are earlier lines, and no room to scroll up to them. */
  readonly isCut: boolean;
  readonly error: string | null;
}

/** Keeps a bounded part of a log on a screen: its end, or where the user is. */
export class LogViewer {
  readonly changed = new Signal<this, void>(this);
  readonly node = document.createElement('div');

  constructor(private readonly _model: IJobsModel) {
    this._screen = new LogScreen(this.node);
    this.node.addEventListener('scroll', () => this._onScroll());
    this.node.addEventListener('keydown', event => this._onKey(event));
    this._resizes.observe(this.node);
  }

  state: ILogState = {
    follows: true,
    isEmpty: null,
    isCut: false,
    error: null
  };

  dispose(): void {
    this._resizes.disconnect();
    this._source = null;
    Signal.clearData(this);
  }

  show(source: ILogSource): void {
    const old = this._source;
    const isSamePart =
      old?.id === source.id &&
      old.attempt === source.attempt &&
      old.rank === source.rank;
    this._source = source;
    if (isSamePart && !this.state.follows) {
      this._openAt(this._anchor);
    } else {
      this._screen.paint(new LogLines(), '');
      this._set({ follows: true, isEmpty: null, isCut: false });
      this._openAt(null);
    }
  }

  /** Note that there may be more to read. */
  ring(): void {
    this._rings += 1;
    void this._work();
  }

  follow(follows: boolean): void {
    this._set({ follows });
    if (follows && this._goal) {
      this._openAt(null);
    }
    this._draw();
    void this._work();
  }

  showEarlier(): void {
    this._wantsEarlier = true;
    this.follow(false);
  }

  /** Mark a text wherever it shows, and go to the match in the line at `offset`. */
  find(query: string, offset?: number): void {
    const isNew = offset !== this._match || query !== this._query;
    [this._query, this._match] = [query, offset];
    if (offset === undefined || !isNew) {
      this._draw();
      return;
    }
    this._set({ follows: false });
    this._wantsEarlier = false;
    const anchor = { offset, top: this.node.clientHeight / 2 };
    if (this._reader?.lines.holds(offset)) {
      this._draw(anchor);
    } else {
      this._openAt(anchor);
    }
  }

  /** The lines are laid out in another way now. */
  refit(): void {
    this._draw(this._anchor);
    void this._work();
  }

  private _openAt(anchor: IAnchor | null): void {
    [this._reader, this._goal] = [null, anchor];
    this._turn += 1;
    this.ring();
  }

  private async _work(): Promise<void> {
    if (this._isWorking) {
      return;
    }
    this._isWorking = true;
    for (let step = this._next(); step; step = this._next()) {
      const [began, turn, rings] = [performance.now(), this._turn, this._rings];
      try {
        await step();
        this._ringsAnswered = rings;
        this._set({ error: null });
      } catch (error) {
        // A lost connection and a deleted job have their own messages.
        const isLost = this._model.connectionStatus !== 'connected';
        this._set({
          error: isLost || isNotFound(error) ? null : messageOf(error)
        });
        if (turn === this._turn && rings === this._rings) {
          break;
        }
      }
      if (turn === this._turn) {
        const pause = Math.max(
          MIN_PAUSE_MS,
          Math.min(500, performance.now() - began)
        );
        await new Promise(resolve => setTimeout(resolve, pause));
      }
    }
    this._isWorking = false;
  }

  private _next(): (() => Promise<void>) | null {
    const [source, reader] = [this._source, this._reader];
    const isConnected = this._model.connectionStatus === 'connected';
    if (!source || !isConnected || this.node.clientHeight === 0) {
      return null;
    }
    const { follows } = this.state;
    if (!reader || (follows && reader.behind > 2 * FOLLOWING_BYTES)) {
      return () => this._open(source, follows ? null : this._goal);
    }
    const { above, below } = this._screen.margins;
    // Opening anew would end a selection.
    if (above < NEAR && reader.hasEarlier && !this._screen.hasSelection) {
      const [anchor, goal] = [this._anchor, this._goal];
      if (this._wantsEarlier && !follows) {
        return () => this._open(source, anchor);
      }
      if (reader.reach < MOST_REACH) {
        const later =
          goal && goal.offset > (anchor?.offset ?? 0) ? goal : anchor;
        return () =>
          this._open(source, follows ? null : later, 4 * reader.reach);
      }
    }
    const isStale = this._rings > this._ringsAnswered || reader.behind > 0;
    if (isStale && (follows || below < NEAR)) {
      return async () => {
        await reader.readOn(
          follows ? FOLLOWING_BYTES : reader.reach * SCROLLING_BYTES
        );
        this._draw();
      };
    }
    return null;
  }

  private async _open(
    source: ILogSource,
    goal: IAnchor | null,
    reach = 1
  ): Promise<void> {
    const turn = this._turn;
    const reader = await LogReader.open(
      this._model.client,
      source,
      goal?.offset,
      reach
    );
    if (goal) {
      await reader.readOn(reach * SCROLLING_BYTES);
    }
    if (turn === this._turn) {
      // The user may have scrolled on meanwhile.
      const now = this._reader && this._anchor;
      [this._reader, this._goal, this._wantsEarlier] = [reader, goal, false];
      this._draw(now && reader.lines.holds(now.offset) ? now : goal);
    }
  }

  /** Without an anchor, what is in view stays there. */
  private _draw(wanted: IAnchor | null = null): void {
    const lines = this._reader?.lines;
    if (!lines || this.node.clientHeight === 0) {
      return;
    }
    const { follows } = this.state;
    const anchor = wanted ?? this._screen.anchor;
    lines.trim(follows || !anchor ? Infinity : lines.numberAt(anchor.offset));
    this._screen.paint(lines, this._query);
    const mark = this._screen.point(this._match);
    if (follows) {
      this._screen.scrollToEnd();
    } else if (anchor) {
      this._screen.scrollTo(anchor);
    }
    if (!follows && wanted?.offset === this._match) {
      mark?.scrollIntoView({ block: 'nearest', inline: 'nearest' });
    }
    this._noteScroll();
    const { hasEarlier = false, reach = 1 } = this._reader ?? {};
    this._set({
      isEmpty: lines.isEmpty && !hasEarlier,
      isCut:
        hasEarlier && reach === MOST_REACH && this._screen.margins.above === 0
    });
  }

  private _noteScroll(): void {
    this._scrollTop = this.node.scrollTop;
    this._anchor = this._screen.anchor;
  }

  private _onScroll(): void {
    const moved = this.node.scrollTop - this._scrollTop;
    if (moved === 0 || !this._reader || this.node.clientHeight === 0) {
      return;
    }
    this._noteScroll();
    this._wantsEarlier = moved < 0;
    const isAtEnd = this._screen.margins.below * this.node.clientHeight < 4;
    if (moved < 0 && !isAtEnd) {
      this._set({ follows: false });
    } else if (moved > 0 && isAtEnd && this._reader.behind === 0) {
      this._set({ follows: true });
    }
    void this._work();
  }

  private _onKey(event: KeyboardEvent): void {
    if (event.key === 'End') {
      this.follow(true);
    } else if (event.key === 'Home') {
      this._set({ follows: false });
      this._openAt({ offset: 0, top: 0 });
    } else if (event.key === 'a' && (event.ctrlKey || event.metaKey)) {
      this._screen.selectAll();
    } else {
      return;
    }
    event.preventDefault();
  }

  private _set(changes: Partial<ILogState>): void {
    const state = { ...this.state, ...changes };
    if (JSON.stringify(state) !== JSON.stringify(this.state)) {
      this.state = state;
      this.changed.emit();
    }
  }

  private readonly _resizes = new ResizeObserver(() => this.refit());
  private readonly _screen: LogScreen;
  /** What was at the top of the view when it last moved. */
  private _anchor: IAnchor | null = null;
  /** Where the reader was opened, or is to be. Null is the end. */
  private _goal: IAnchor | null = null;
  private _isWorking = false;
  private _match: number | undefined;
  private _query = '';
  private _reader: LogReader | null = null;
  private _rings = 0;
  private _ringsAnswered = 0;
  private _scrollTop = 0;
  private _source: ILogSource | null = null;
  /** Grows when whatever is being fetched is no longer wanted. */
  private _turn = 0;
  /** The user has moved up since the reader was opened. */
  private _wantsEarlier = false;
}
