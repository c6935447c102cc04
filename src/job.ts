import type { IJob } from './tokens';

export function isJobId(value: unknown): value is string {
  return typeof value === 'string' && /^[a-z0-9]{10}$/.test(value);
}

export function isLive(job: IJob): boolean {
  return !['completed', 'failed', 'stopped'].includes(job.status);
}

export function newestFirst(a: IJob, b: IJob): number {
  return Date.parse(b.created_at) - Date.parse(a.created_at);
}

/** Started jobs, then the queue in its order, then ended jobs. */
export function listOrder(a: IJob, b: IJob): number {
  return (
    Number(isLive(b)) - Number(isLive(a)) ||
    (a.queue_position ?? 0) - (b.queue_position ?? 0) ||
    newestFirst(a, b)
  );
}
