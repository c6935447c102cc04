/** What the front end reads of the service's replies; see docs/reference/http-api.md. */

export type JobStatus =
  | 'queued'
  | 'starting'
  | 'running'
  | 'stopping'
  | 'completed'
  | 'failed'
  | 'stopped';

export interface IResources {
  readonly cpus: number | null;
  readonly memory: number | null;
  readonly gpus: number | null;
  readonly gpu_type: string | null;
}

export interface IWorkerGroup {
  readonly launcher: string;
  readonly workers: number;
  /** On each worker. */
  readonly processes: number | null;
}

/** How a sweep's trials stand. The rest are queued. */
export interface ITrialCounts {
  readonly total: number;
  readonly running: number;
  readonly completed: number;
  readonly failed: number;
  readonly stopped: number;
}

export interface ITrial {
  readonly number: number;
  readonly parameters: Readonly<Record<string, string>>;
}

/** The optional keys come once the trial is a job. */
export interface ITrialRow extends ITrial {
  readonly status: JobStatus;
  readonly id?: string;
  readonly message?: string | null;
  /** Null where a value was not finite. */
  readonly metrics?: Readonly<Record<string, number | null>>;
  readonly progress?: number | null;
  /** In seconds. */
  readonly duration?: number | null;
}

export interface IJob {
  readonly id: string;
  readonly name: string;
  readonly desc: string;
  readonly kind: 'cell' | 'command' | 'lab';
  readonly status: JobStatus;
  readonly reason: string | null;
  readonly message: string | null;
  readonly exit_code: number | null;
  readonly queue_position: number | null;
  readonly progress: number | null;
  readonly detached: boolean;
  readonly instance: string | null;
  readonly backend: string;
  readonly resources: IResources;
  /** Of one worker. */
  readonly price_per_hour: number | null;
  readonly team: IWorkerGroup | null;
  /** If it is a sweep, which runs nothing itself. */
  readonly trials: ITrialCounts | null;
  readonly trial: (ITrial & { readonly sweep: string }) | null;
  readonly engine_id: string | null;
  /** Of the backend's own page for it. */
  readonly url: string | null;
  /** Where a JupyterLab listens. */
  readonly address: string | null;
  readonly node: string | null;
  readonly gpu_model: string | null;
  readonly notices: readonly string[];
  readonly attempt: number;
  readonly max_attempts: number;
  readonly attempts: readonly {
    readonly number: number;
    readonly ended_at: string;
    readonly message: string | null;
  }[];
  readonly parent: string | null;
  readonly children: readonly string[];
  readonly after: readonly string[];
  readonly notebook: string | null;
  readonly folder: string;
  readonly created_at: string;
  readonly started_at: string | null;
  readonly finished_at: string | null;
  /** When it reaches its time limit. */
  readonly ends_at: string | null;
  readonly history: readonly { status: JobStatus; at: string }[];
  readonly results: string | null;
  readonly results_held: boolean;
  readonly pulled: boolean;
}

export interface IJobList {
  readonly jobs: readonly IJob[];
  readonly next: string | null;
}

export interface IJobsFilter {
  readonly active?: boolean;
  readonly status?: JobStatus;
  readonly backend?: string;
  readonly notebook?: string;
  readonly search?: string;
  /** False leaves out the trials of sweeps. */
  readonly trials?: boolean;
}

export interface IJobSpec {
  readonly cell: { source: string; cell_id: string | null } | null;
  readonly timeout: number | null;
  readonly env: Readonly<Record<string, string>>;
  readonly secrets: readonly string[];
  readonly software: {
    readonly is_pinned: boolean;
    readonly interpreter: string | null;
    readonly python: string | null;
    readonly python_version: string | null;
    readonly conda_env: string | null;
    readonly image: string | null;
    readonly no_internet: boolean;
    readonly pip: readonly string[];
    readonly packages: readonly {
      name: string;
      version: string;
      why: string;
    }[];
  };
}

export interface ILaunchParameters {
  readonly source: string;
  /** The magic's line or the command line. A job file has neither. */
  readonly line: string | null;
  readonly job_file: string;
}

export interface IFileRow {
  readonly path: string;
  readonly kind: 'file' | 'link' | 'mount' | 'deleted';
  readonly size: number;
  readonly to: string;
}

/** What went into a job, or came out of it. */
export interface IContents {
  readonly variables: readonly {
    name: string;
    type: string;
    size: number;
    why: string;
  }[];
  readonly files: readonly IFileRow[];
  readonly file_count: number;
  readonly file_size: number;
  readonly notices?: readonly string[];
}

export interface IChart {
  readonly name: string;
  readonly axis: 'time' | 'step' | 'count';
  readonly lines: readonly {
    attempt: number;
    /** These two in a sweep's charts. */
    trial?: number;
    label?: string;
    x: number[];
    /** Null where a value was not finite. */
    y: (number | null)[];
  }[];
}

export interface IDisplay {
  readonly data?: Record<string, unknown>;
  readonly metadata?: Record<string, unknown>;
  readonly traceback?: readonly string[];
}

/** What each `GET jobs/ID/PART` gives. */
export interface IJobParts {
  spec: IJobSpec;
  launch: ILaunchParameters;
  inputs: IContents;
  results: IContents;
  charts: {
    usage: readonly IChart[];
    metrics: readonly IChart[];
    /** How many of a sweep's started trials are not drawn. */
    left_out?: number;
  };
  trials: { trials: readonly ITrialRow[] };
  link: { url: string | null };
  displays: { displays: readonly number[]; dropped: number };
}

export interface IInstance extends IResources {
  readonly name: string;
  readonly backend: string;
  readonly price_per_hour: number | null;
}

export interface INode {
  readonly name: string;
  readonly state: string;
  readonly total: IResources;
  readonly free: IResources;
}

export interface IBackendState {
  readonly name: string;
  readonly type: string;
  readonly state: 'ready' | 'unreachable' | 'needs_sign_in';
  readonly message: string | null;
  readonly has_sign_in: boolean;
  readonly nodes: readonly INode[];
}

export interface ISchedule {
  readonly id: string;
  readonly name: string;
  readonly cron: string;
  readonly timezone: string;
  readonly paused: boolean;
  readonly next_runs: readonly string[];
  readonly last_job: string | null;
  readonly message: string | null;
}

/** What each `GET NAME` gives. */
export interface IListings {
  backends: { backends: readonly IBackendState[] };
  configuration: { backends: Readonly<Record<string, string>> };
  instances: { instances: readonly IInstance[] };
  schedules: { schedules: readonly ISchedule[] };
}

export type LogStream = 'stdout' | 'stderr' | 'rich' | 'system';

/** Which part of which job's log. */
export interface ILogSource {
  readonly id: string;
  readonly attempt: number | 'all';
  /** Undefined for all ranks. */
  readonly rank?: number;
  readonly system: boolean;
}

/** A run of bytes, which may end inside a character or an escape sequence. */
export interface ILogChunk {
  readonly stream: LogStream;
  readonly offset: number;
  /** In Unix seconds; null if it is that of the chunk before. */
  readonly time: number | null;
  readonly bytes: Uint8Array;
}

export interface ILogPage {
  readonly chunks: readonly ILogChunk[];
  /** Resumes just after this page. */
  readonly cursor: string;
  /** How many bytes of the log come before this page, and after it. */
  readonly skipped: number;
  readonly behind: number;
}

export type LogQuery =
  | { cursor: string; limit: number }
  | { tail_lines: number; tail_bytes: number; end?: number };

export interface ILogMatches {
  /** The offsets of the lines that match. */
  readonly lines: readonly number[];
  /** Whether earlier ones were left out. */
  readonly more: boolean;
}

export interface IRestart {
  readonly placement?: { instances: string[] };
  readonly timeout?: string;
  /** Of a sweep, only the trials that did not complete. */
  readonly failed?: boolean;
}

export interface ILabRequest {
  readonly instance?: string;
  readonly timeout?: string;
  readonly image?: string;
  readonly dir?: string;
}

export interface IRunRequest {
  readonly path: string;
  readonly arguments: string;
  readonly kernel?: string;
  readonly instance?: string;
  readonly timeout?: string;
  readonly at?: string;
  readonly cron?: string;
  readonly timezone: string;
}

export interface ISubmitReply {
  /** That of the job or the schedule; a dry run has none. */
  readonly id: string | null;
  readonly notices: string[];
}

/** That something has changed, which whoever shows it has to fetch. */
export interface INews {
  readonly type: 'output' | 'displays' | 'readings' | 'schedule';
  readonly id: string;
}

export type Update =
  | { type: 'hello' }
  | { type: 'job'; job: IJob }
  | { type: 'deleted'; id: string }
  | { type: 'ping' }
  | INews;
