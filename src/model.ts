import { type ISignal, Signal } from '@lumino/signaling';

import { listOrder } from './job';
import type {
  ConnectionStatus,
  IJob,
  IJobsClient,
  IJobsModel,
  IJobsPage,
  Update
} from './tokens';
import { UpdateSocket } from './updates';

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 1000;

export class JobsModel implements IJobsModel {
  constructor(readonly client: IJobsClient) {
    this._socket = new UpdateSocket(client, {
      onUpdate: (update, isCurrent) => this._onUpdate(update, isCurrent),
      onLost: () => void this._onLost()
    });
  }

  get connectionStatus(): ConnectionStatus {
    return this._connectionStatus;
  }

  get problem(): unknown {
    return this._problem;
  }

  get jobs(): readonly IJob[] {
    this._sorted ??= [...this._listed]
      .flatMap(id => this._known.get(id) ?? [])
      .sort(listOrder);
    return this._sorted;
  }

  get hasOlder(): boolean {
    return this._olderCursor !== null;
  }

  get changed(): ISignal<this, void> {
    return this._changed;
  }

  get outputGrew(): ISignal<this, string> {
    return this._outputGrew;
  }

  connect(): void {
    this._socket.open();
  }

  get(id: string): IJob | null | undefined {
    return this._known.get(id);
  }

  async lookUp(id: string): Promise<void> {
    this._learn(id, await this.client.get(id));
    this._emitChanged();
  }

  async loadOlder(): Promise<void> {
    const cursor = this._olderCursor;
    if (cursor === null) {
      return;
    }
    const page = await this.client.list({ cursor, limit: PAGE_SIZE });
    if (cursor === this._olderCursor) {
      this._wanted += PAGE_SIZE;
      this._olderCursor = page.next;
      this._addToList(page.jobs);
    }
  }

  private async _onUpdate(
    update: Update,
    isCurrent: () => boolean
  ): Promise<void> {
    switch (update.type) {
      case 'hello':
        await this._reload(isCurrent);
        break;
      case 'job':
        this._known.set(update.job.id, update.job);
        this._addToList([update.job]);
        break;
      case 'deleted':
        this._known.set(update.id, null);
        this._listed.delete(update.id);
        this._emitChanged();
        break;
      case 'output':
        this._outputGrew.emit(update.id);
        break;
    }
  }

  /** Start afresh, since anything may have changed while disconnected. */
  private async _reload(isCurrent: () => boolean): Promise<void> {
    const [live, recent] = await Promise.all([
      this._fetch(Infinity, true),
      this._fetch(this._wanted, false)
    ]);
    if (!isCurrent()) {
      return;
    }
    this._known.clear();
    this._listed.clear();
    this._olderCursor = recent.next;
    this._connectionStatus = 'connected';
    this._problem = null;
    this._addToList([...live.jobs, ...recent.jobs]);
  }

  private async _fetch(count: number, active: boolean): Promise<IJobsPage> {
    const jobs: IJob[] = [];
    let next: string | null = null;
    do {
      const page: IJobsPage = await this.client.list({
        active,
        cursor: next ?? undefined,
        limit: Math.min(count - jobs.length, MAX_PAGE_SIZE)
      });
      jobs.push(...page.jobs);
      next = page.next;
    } while (next !== null && jobs.length < count);
    return { jobs, next };
  }

  private async _onLost(): Promise<void> {
    this._connectionStatus = 'disconnected';
    this._emitChanged();
    // A browser never says why a socket failed, but a plain request does.
    const problem = await this.client.check().then(
      () => null,
      (error: unknown) => error
    );
    if (this.connectionStatus === 'disconnected') {
      this._problem = problem;
      this._emitChanged();
    }
  }

  private _addToList(jobs: readonly IJob[]): void {
    for (const job of jobs) {
      this._learn(job.id, job);
      this._listed.add(job.id);
    }
    this._emitChanged();
  }

  /** A response may be older than an update, so it never replaces one. */
  private _learn(id: string, job: IJob | null): void {
    if (!this._known.has(id)) {
      this._known.set(id, job);
    }
  }

  private _emitChanged(): void {
    this._sorted = null;
    this._changed.emit();
  }

  private readonly _changed = new Signal<this, void>(this);
  private readonly _known = new Map<string, IJob | null>();
  private readonly _listed = new Set<string>();
  private readonly _outputGrew = new Signal<this, string>(this);
  private readonly _socket: UpdateSocket;
  private _connectionStatus: ConnectionStatus = 'connecting';
  private _olderCursor: string | null = null;
  private _problem: unknown = null;
  private _sorted: IJob[] | null = null;
  private _wanted = PAGE_SIZE;
}
