import type { IJob, IJobsFilter } from './api';

export function isJobId(value: unknown): value is string {
  return typeof value === 'string' && /^[a-z0-9]{10}$/.test(value);
}

export function isLive(job: Pick<IJob, 'status'>): boolean {
  return !['completed', 'failed', 'stopped'].includes(job.status);
}

export function hasResults(job: IJob): boolean {
  return !isLive(job) && job.results !== null;
}

/** A sweep has no log, reports or files of its own. */
export function hasOutput(job: IJob): boolean {
  return !job.trials;
}

/** A JupyterLab works on its files in place. */
export function returnsFiles(job: IJob): boolean {
  return hasOutput(job) && job.kind !== 'lab';
}

/** Whether `%job pull` brings something: for a sweep, its trials. */
export function canLoad(job: IJob): boolean {
  return job.kind === 'cell' && (job.trials ? !isLive(job) : hasResults(job));
}

/** Spark's executors are its own affair, so only its driver counts. */
export function rankCount({ team }: IJob): number {
  return !team || team.launcher === 'spark'
    ? 1
    : team.workers * (team.processes ?? 1);
}

/** A trial is reached through its sweep, which also speaks for it. */
export function standsAlone(job: IJob): boolean {
  return !job.trial;
}

export function newestFirst(a: IJob, b: IJob): number {
  return (
    Number(a.created_at < b.created_at) - Number(a.created_at > b.created_at)
  );
}

/** Started jobs, then the queue in its order, other waiting jobs, ended jobs. */
export function listOrder(a: IJob, b: IJob): number {
  return rank(a) - rank(b) || newestFirst(a, b);
}

function rank(job: IJob): number {
  const last = Number.MAX_SAFE_INTEGER;
  if (job.status === 'queued') {
    return job.queue_position ?? last - 1;
  }
  return isLive(job) ? 0 : last;
}

/** As the service decides it, for a job that changes after it has answered. */
export function matches(job: IJob, filter: IJobsFilter): boolean {
  const { active, status, backend, notebook, search, trials } = filter;
  const words = search?.toLowerCase().split(/\s+/) ?? [];
  const text = () =>
    [job.id, job.name, job.desc, job.instance, job.backend]
      .concat(job.notebook?.split('/').at(-1) ?? '')
      .join(' ')
      .toLowerCase();
  return (
    (trials !== false || standsAlone(job)) &&
    (!active || isLive(job)) &&
    (!status || job.status === status) &&
    (!backend || job.backend === backend) &&
    (!notebook || job.notebook === notebook) &&
    words.every(word => text().includes(word))
  );
}
