import { Token } from '@lumino/coreutils';
import type { ISignal } from '@lumino/signaling';

/** The jobs of this server's user, kept up to date. */
export const IJobsModel = new Token<IJobsModel>(
  'jupyterlab-jobs:IJobsModel',
  'The live list of jobs, and a client of the job service.'
);

/** Every command takes the job's `id` as an argument. */
export namespace CommandIDs {
  export const remove = 'jobs:delete';
  export const downloadLog = 'jobs:download-log';
  export const kill = 'jobs:kill';
  export const openLog = 'jobs:open-log';
  export const restart = 'jobs:restart';
  export const showPanel = 'jobs:show-panel';
}

export type JobStatus =
  | 'queued'
  | 'starting'
  | 'running'
  | 'stopping'
  | 'completed'
  | 'failed'
  | 'stopped';

/** The keys of a job that the front end reads; see docs/http-api.md. */
export interface IJob {
  readonly id: string;
  readonly name: string;
  readonly desc: string | null;
  readonly status: JobStatus;
  readonly reason: string | null;
  readonly message: string | null;
  readonly queue_position: number | null;
  readonly instance: string | null;
  readonly backend: string;
  readonly notices: readonly string[];
  readonly parent: string | null;
  readonly children: readonly string[];
  readonly created_at: string;
  readonly started_at: string | null;
  readonly finished_at: string | null;
  readonly results: unknown;
}

export interface IJobsPage {
  readonly jobs: readonly IJob[];
  readonly next: string | null;
}

export interface IJobsQuery {
  readonly active?: boolean;
  readonly cursor?: string;
  readonly limit: number;
}

export type LogStream = 'stdout' | 'stderr' | 'rich' | 'system';

/** A run of bytes, which may end inside a character or an escape sequence. */
export interface ILogChunk {
  readonly stream: LogStream;
  readonly offset: number;
  readonly bytes: Uint8Array;
}

export interface ILogPage {
  readonly chunks: readonly ILogChunk[];
  /** Resumes just after this page. */
  readonly cursor: string;
  /** How many bytes of the log follow this page. */
  readonly behind: number;
}

export type LogQuery = ({ cursor: string } | { tail_bytes: number }) & {
  limit: number;
};

export type Update =
  | { type: 'hello' }
  | { type: 'job'; job: IJob }
  | { type: 'deleted'; id: string }
  | { type: 'output'; id: string }
  | { type: 'ping' };

/** The job service's HTTP API, as the Jupyter server passes it through. */
export interface IJobsClient {
  /** Rejects with the reason if the service cannot be reached. */
  check(): Promise<void>;
  list(query: IJobsQuery): Promise<IJobsPage>;
  /** Resolves to null if there is no such job. */
  get(id: string): Promise<IJob | null>;
  kill(id: string, force: boolean): Promise<void>;
  restart(id: string): Promise<void>;
  remove(id: string): Promise<void>;
  readLog(id: string, query: LogQuery): Promise<ILogPage>;
  /** An address that a link can download the whole log from. */
  logUrl(id: string, plain: boolean): string;
  openUpdates(): WebSocket;
}

export type ConnectionStatus = 'connecting' | 'connected' | 'disconnected';

export interface IJobsModel {
  readonly client: IJobsClient;
  readonly connectionStatus: ConnectionStatus;
  /** The error that explains a lost connection, or null. */
  readonly problem: unknown;
  /** The jobs listed so far: started ones, the queue, then ended ones. */
  readonly jobs: readonly IJob[];
  readonly hasOlder: boolean;
  /** Emitted when a job, the list or the connection's status has changed. */
  readonly changed: ISignal<IJobsModel, void>;
  /** Emitted with the id of a job whose log has grown. */
  readonly outputGrew: ISignal<IJobsModel, string>;

  /**
   * Connect now, unless connected. Nothing is asked of the server until then,
   * so a user who runs no jobs starts no service.
   */
  connect(): void;
  /** The job; null if there is none; undefined if it needs a `lookUp`. */
  get(id: string): IJob | null | undefined;
  /** Ask the server about a job, which the list may not reach back to. */
  lookUp(id: string): Promise<void>;
  loadOlder(): Promise<void>;
}
