import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import type { IJob } from '../api';
import { formatDuration, formatMoment, formatStatus } from '../format';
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
  return isLive(job) && TROUBLES.includes(job.reason ?? '')
    ? 'trouble'
    : job.status;
}

/** A job's icon, name, status, instance and duration. CSS lays them out. */
export function JobFacts({ job }: IJobProps): React.JSX.Element {
  const { trans } = useJobsContext();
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
        <span className="jp-Jobs-instance">{job.instance ?? job.backend}</span>
      </span>
      {job.started_at && (
        <Duration start={job.started_at} end={job.finished_at} />
      )}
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

function Duration(props: { start: string; end: string | null }) {
  const { trans } = useJobsContext();
  const [now, setNow] = React.useState(Date.now);
  React.useEffect(() => {
    if (props.end === null) {
      const timer = setInterval(() => setNow(Date.now()), 1000);
      return () => clearInterval(timer);
    }
  }, [props.end]);
  const end = props.end === null ? now : Date.parse(props.end);
  return (
    <span
      className="jp-Jobs-duration"
      title={trans.__('Started %1', formatMoment(props.start))}
    >
      {formatDuration(end - Date.parse(props.start), trans)}
    </span>
  );
}

/** Why the job waits or has ended, and what can be done about it. */
export function JobMessage({ job }: IJobProps): React.JSX.Element | null {
  const { trans } = useJobsContext();
  if (!job.message) {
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
