import React from 'react';

import { formatDuration, formatStatus } from '../format';
import { statusIcons } from '../icons';
import type { IJob } from '../tokens';
import { useJobsContext } from './context';

interface IJobProps {
  job: IJob;
}

/** A job's icon, name, status, instance and duration. CSS lays them out. */
export function JobFacts({ job }: IJobProps): React.JSX.Element {
  const { trans } = useJobsContext();
  const icon = statusIcons[job.status];
  return (
    <div className="jp-Jobs-facts" data-status={job.status}>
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

function Duration(props: { start: string; end: string | null }) {
  const { trans } = useJobsContext();
  const [now, setNow] = React.useState(Date.now);
  const start = new Date(props.start);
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
      title={trans.__('Started %1', start.toLocaleString())}
    >
      {formatDuration(end - start.getTime(), trans)}
    </span>
  );
}

/** Why the job waits or has ended. */
export function JobMessage({ job }: IJobProps): React.JSX.Element | null {
  return job.message ? (
    <p className="jp-Jobs-message" data-status={job.status}>
      {job.message}
    </p>
  ) : null;
}
