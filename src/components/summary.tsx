import React from 'react';

import { JobActions } from './actions';
import { useJob, useJobsContext } from './context';
import { JobFacts, JobMessage } from './facts';
import { JobLink, Sentence } from './text';

/** All about a job but its log. */
export function JobSummary(props: {
  id: string;
  /** Shows a related job. */
  linkCommand: string;
  viewCommand?: string;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { id, linkCommand, viewCommand } = props;
  const job = useJob(id);
  if (!job) {
    return (
      <p className="jp-Jobs-placeholder">
        {job === null
          ? trans.__('Job %1 has been deleted.', id)
          : trans.__('Loading…')}
      </p>
    );
  }
  return (
    <>
      <div className="jp-Jobs-heading">
        <JobFacts job={job} />
        <code className="jp-Jobs-id" title={trans.__('Job ID')}>
          {job.id}
        </code>
        <JobActions job={job} viewCommand={viewCommand} />
      </div>
      <div className="jp-Jobs-remarks">
        {job.desc && <p>{job.desc}</p>}
        <JobMessage job={job} />
        {job.notices.map(notice => (
          <p key={notice} className="jp-Jobs-notice">
            {notice}
          </p>
        ))}
        <div className="jp-Jobs-lineage">
          {job.parent && (
            <span>
              <Sentence text={link => trans.__('Restart of %1', link)}>
                <JobLink id={job.parent} command={linkCommand} />
              </Sentence>
            </span>
          )}
          {job.children.map(child => (
            <span key={child}>
              <Sentence text={link => trans.__('Restarted as %1', link)}>
                <JobLink id={child} command={linkCommand} />
              </Sentence>
            </span>
          ))}
        </div>
      </div>
    </>
  );
}
