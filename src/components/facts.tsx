import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import type { IJob } from '../api';
import {
  formatDuration,
  formatMoment,
  formatStatus,
  formatTally,
  formatTeam
} from '../format';
import { statusIcons, troubleIcon } from '../icons';
import { isLive } from '../job';
import { CommandIDs } from '../tokens';
import { CommandButton } from './actions';
import { useJobsContext } from './context';
import { Prose } from './text';

interface IJobProps {
  job: IJob;
}

const TROUBLES = ['needs_sign_in', 'stalled', 'unreachable'];

function lookOf(job: IJob): string {
  const isTroubled = isLive(job)
    ? TROUBLES.includes(job.reason ?? '')
    : job.status === 'completed' && !!job.trials?.failed;
  return isTroubled ? 'trouble' : job.status;
}

/** A job's icon, name, status, instance and duration. CSS lays them out. */
export function JobFacts({ job }: IJobProps): React.JSX.Element {
  const { trans } = useJobsContext();
  const { team, trials } = job;
  const look = lookOf(job);
  const icon = look === 'trouble' ? troubleIcon : statusIcons[job.status];
  return (
    <div className="jp-Jobs-facts" data-status={look}>
      <span className="jp-Jobs-icon" aria-hidden="true">
        <icon.react tag={null} />
      </span>
      <span className="jp-Jobs-name" title={job.name}>
        {job.name}
      </span>
      <span className="jp-Jobs-state">
        <span className="jp-Jobs-status">{formatStatus(job, trans)}</span>
        {trials && (
          <span className="jp-Jobs-detail" title={formatTally(trials, trans)}>
            {trans.__('%1/%2 trials', trials.completed, trials.total)}
          </span>
        )}
        <span
          className="jp-Jobs-detail"
          title={team ? formatTeam(team, trans) : undefined}
        >
          {team && team.workers > 1 && `${team.workers} × `}
          {job.instance ?? job.backend}
        </span>
      </span>
      {job.started_at && <Times job={job} start={job.started_at} />}
    </div>
  );
}

/** Only for the eye, since the status says the same. */
export function JobProgress({ job }: IJobProps): React.JSX.Element | null {
  return job.progress !== null && isLive(job) ? (
    <div className="jp-Jobs-progress" aria-hidden="true">
      <div style={{ width: `${job.progress * 100}%` }} />
    </div>
  ) : null;
}

/** How long it has run, and how long it still may. */
function Times({ job, start }: IJobProps & { start: string }) {
  const { trans } = useJobsContext();
  const { finished_at: end, ends_at: limit } = job;
  const [clock, setClock] = React.useState(Date.now);
  React.useEffect(() => {
    if (end === null) {
      const timer = setInterval(() => setClock(Date.now()), 1000);
      return () => clearInterval(timer);
    }
  }, [end]);
  const now = end === null ? clock : Date.parse(end);
  return (
    <>
      <span
        className="jp-Jobs-duration"
        title={trans.__('Started %1', formatMoment(start))}
      >
        {formatDuration(now - Date.parse(start), trans)}
      </span>
      {limit && isLive(job) && (
        <span
          className="jp-Jobs-duration jp-mod-left"
          title={trans.__('Reaches its time limit %1', formatMoment(limit))}
        >
          {trans.__('%1 left', formatDuration(Date.parse(limit) - now, trans))}
        </span>
      )}
    </>
  );
}

/** A sweep's counts. */
export function JobTally({ job }: IJobProps): React.JSX.Element | null {
  const { trans } = useJobsContext();
  return (
    job.trials && (
      <p
        className="jp-Jobs-message"
        data-status={job.trials.failed > 0 ? 'trouble' : undefined}
      >
        {formatTally(job.trials, trans)}
      </p>
    )
  );
}

/** Why the job waits or has ended, and what can be done about it. */
export function JobMessage({ job }: IJobProps): React.JSX.Element | null {
  const { trans } = useJobsContext();
  // A killed sweep's message only repeats its counts.
  if (!job.message || (job.trials && job.reason === 'killed')) {
    return null;
  }
  return (
    <p className="jp-Jobs-message" data-status={lookOf(job)}>
      <Prose text={job.message} />{' '}
      {job.status === 'failed' && remedy(job.reason, trans)}
      {job.reason === 'needs_sign_in' && (
        <CommandButton
          command={CommandIDs.signIn}
          args={{ backend: job.backend }}
        />
      )}
    </p>
  );
}

function remedy(reason: string | null, trans: TranslationBundle): string {
  const remedies: Record<string, string | undefined> = {
    out_of_memory: trans.__('Restart offers a larger instance.'),
    preempted: trans.__('Restart queues it again, with its checkpoints.'),
    timeout: trans.__('Restart offers a longer time limit.')
  };
  return remedies[reason ?? ''] ?? '';
}
