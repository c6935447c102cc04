import type { TranslationBundle } from '@jupyterlab/translation';

import type { IJob, JobStatus } from './tokens';

export function formatStatus(job: IJob, trans: TranslationBundle): string {
  if (job.queue_position !== null) {
    return trans.__('Queued #%1', job.queue_position);
  }
  // The status is then only the last that was seen.
  if (job.reason === 'needs_sign_in') {
    return trans.__('Needs sign-in');
  }
  if (job.reason === 'unreachable') {
    return trans.__('Unreachable');
  }
  const labels: Record<JobStatus, string> = {
    queued: trans.__('Queued'),
    starting: trans.__('Starting'),
    running: trans.__('Running'),
    stopping: trans.__('Stopping'),
    completed: trans.__('Completed'),
    failed: trans.__('Failed'),
    stopped: trans.__('Stopped')
  };
  return labels[job.status];
}

/** The two largest units, such as "3m 07s". */
export function formatDuration(ms: number, trans: TranslationBundle): string {
  // The browser's clock may be behind the server's.
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  const days = Math.floor(hours / 24);
  const pad = (count: number) => String(count).padStart(2, '0');
  if (days > 0) {
    return trans.__('%1d %2h', days, pad(hours % 24));
  }
  if (hours > 0) {
    return trans.__('%1h %2m', hours, pad(minutes % 60));
  }
  if (minutes > 0) {
    return trans.__('%1m %2s', minutes, pad(seconds % 60));
  }
  return trans.__('%1s', seconds);
}
