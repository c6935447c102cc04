import React from 'react';

import type { IJob } from '../api';
import { formatStatus } from '../format';
import { canLoad, hasResults, isLive } from '../job';
import { CommandIDs } from '../tokens';
import { CommandButton, JobActions } from '../components/actions';
import { useJob, useJobsContext, useModel } from '../components/context';
import {
  JobFacts,
  JobMessage,
  JobProgress,
  JobTally
} from '../components/facts';
import { JobLink, Sentence } from '../components/text';

/** The live card in a cell's output. */
export function JobCard(props: {
  id: string;
  /** As saved in the notebook; shown only while the server has no other. */
  savedName: string;
  isDetached: boolean;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { id, savedName, isDetached } = props;
  const job = useJob(id);
  const isLost = useModel(model => model.connectionStatus === 'disconnected');
  const lostNote = trans.__('Disconnected from the job service. Reconnecting…');

  if (!job) {
    const waitNote = isLost ? lostNote : trans.__('Loading…');
    return (
      <div className="jp-Jobs-card jp-mod-unknown">
        <span className="jp-Jobs-name">{savedName}</span>
        <span>
          {job === null
            ? trans.__('Job %1 was deleted, or ran on another machine.', id)
            : waitNote}
        </span>
      </div>
    );
  }
  const child = job.children.at(-1);
  // A sweep that ran again is the same job, but its cell has the older trials.
  const isRerun = job.history.slice(0, -1).some(change => !isLive(change));
  const canPull = (isDetached || isRerun) && canLoad(job);
  return (
    <div
      className="jp-Jobs-card"
      role="group"
      aria-label={trans.__('Job %1', job.name)}
    >
      <div className="jp-Jobs-heading">
        <JobFacts job={job} />
        <JobActions job={job} place="card" />
      </div>
      <JobProgress job={job} />
      <div className="jp-Jobs-remarks">
        {isLost && <p className="jp-Jobs-notice">{lostNote}</p>}
        {(isDetached || isRerun) && <JobTally job={job} />}
        <JobMessage job={job} />
        {child && <Restarted id={child} />}
        {!child && canPull && (
          <p>
            <PullHint job={job} />
          </p>
        )}
      </div>
    </div>
  );
}

/** Points to the latest job in a chain of restarts. */
function Restarted({ id }: { id: string }): React.JSX.Element | null {
  const { trans } = useJobsContext();
  const job = useJob(id);
  if (!job) {
    return null;
  }
  const child = job.children.at(-1);
  if (child) {
    return <Restarted id={child} />;
  }
  const status = formatStatus(job, trans);
  return (
    <p>
      <Sentence text={link => trans.__('Restarted as %1 (%2).', link, status)}>
        <JobLink id={id} command={CommandIDs.showPanel} />
      </Sentence>{' '}
      {(isLive(job) || hasResults(job)) && <PullHint job={job} />}
    </p>
  );
}

function PullHint({ job: { id, trials } }: { job: IJob }) {
  const { trans } = useJobsContext();
  return (
    <>
      <Sentence
        text={code =>
          trials
            ? trans.__('%1 loads its trials.', code)
            : trans.__('%1 loads its results.', code)
        }
      >
        <code>%job pull {id}</code>
      </Sentence>
      <CommandButton command={CommandIDs.loadResults} args={{ id }} />
    </>
  );
}
