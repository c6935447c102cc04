import React from 'react';

import type { IJob } from '../api';
import { formatTeam } from '../format';
import { LabLink } from '../lab/link';
import { CommandIDs } from '../tokens';
import { JobActions } from './actions';
import { useJobsContext } from './context';
import { JobFacts, JobMessage, JobTally } from './facts';
import { JobLink, Notice, Sentence } from './text';

/** Stands in for a job that is not known yet, or is gone. */
export function NoJob(props: {
  id: string;
  job: null | undefined;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  return (
    <p className="jp-Jobs-placeholder">
      {props.job === null
        ? trans.__('Job %1 was deleted, or ran on another machine.', props.id)
        : trans.__('Loading…')}
    </p>
  );
}

/** What stands above a job's log. */
export function JobSummary(props: {
  job: IJob;
  place: 'panel' | 'page';
  rank?: number;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { job, place, rank } = props;
  const { team, trial, url } = job;
  const command = place === 'page' ? CommandIDs.open : CommandIDs.showPanel;
  return (
    <div className="jp-Jobs-summary">
      <div className="jp-Jobs-heading">
        <JobFacts job={job} />
        <code className="jp-Jobs-id" title={trans.__('Job ID')}>
          {job.id}
        </code>
        <JobActions job={job} place={place} rank={rank} />
      </div>
      <div className="jp-Jobs-remarks">
        {job.desc && <p>{job.desc}</p>}
        <JobTally job={job} />
        <JobMessage job={job} />
        {job.kind === 'lab' && job.status === 'running' && (
          <LabLink key={job.id} job={job} />
        )}
        {job.notices
          .filter(notice => !job.message || !notice.includes(job.message))
          .map(notice => (
            <Notice key={notice} text={notice} />
          ))}
        <div className="jp-Jobs-lineage">
          {trial && (
            <span>
              <Sentence
                text={link =>
                  trans.__('Trial %1 of sweep %2', trial.number, link)
                }
              >
                <JobLink id={trial.sweep} command={command} />
              </Sentence>
            </span>
          )}
          {team && <span>{formatTeam(team, trans)}</span>}
          {url && /^https?:\/\//i.test(url) && (
            <a
              className="jp-Jobs-link"
              href={url}
              target="_blank"
              rel="noopener noreferrer"
            >
              {trans.__('Its page on %1', job.backend)}
            </a>
          )}
          {job.attempt > 1 && (
            <span>
              {trans.__('Attempt %1 of %2', job.attempt, job.max_attempts)}
            </span>
          )}
          {job.parent && (
            <span>
              <Sentence text={link => trans.__('Restart of %1', link)}>
                <JobLink id={job.parent} command={command} />
              </Sentence>
            </span>
          )}
          {job.children.map(child => (
            <span key={child}>
              <Sentence text={link => trans.__('Restarted as %1', link)}>
                <JobLink id={child} command={command} />
              </Sentence>
            </span>
          ))}
        </div>
      </div>
    </div>
  );
}
