/** The live card in the output of a job's cell. */

import type { IRenderMime } from '@jupyterlab/rendermime';
import React from 'react';

import type { IJob } from '../api';
import { CommandButton, JobActions } from '../components/actions';
import {
  JobsWidget,
  useJob,
  useJobsContext,
  useModel
} from '../components/context';
import {
  JobMessage,
  JobProgress,
  JobStatusLine,
  SweepCounts
} from '../components/status';
import { Interpolated, JobLink } from '../components/text';
import { CommandIDs } from '../tokens';
import { formatStatus } from '../utils/format';
import { canLoadResults, hasResults, isJobId, isLive } from '../utils/job';

export const JOB_MIME_TYPE = 'application/vnd.jupyterlab-jobs.job+json';

/**
 * The MIME renderer of the card. Its data, `{id, name, detached}`, is
 * untrusted.
 */
export class RenderedJob extends JobsWidget implements IRenderMime.IRenderer {
  renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    const saved = Object(data[JOB_MIME_TYPE]) as Record<string, unknown>;
    const { id, name, detached } = saved;
    this.setContent(
      isJobId(id) ? (
        <JobCard
          id={id}
          savedName={typeof name === 'string' ? name : ''}
          isDetached={detached === true}
        />
      ) : (
        <div className="jp-Jobs-card jp-mod-unknown">
          {this.context.trans.__('This output names no valid job.')}
        </div>
      )
    );
    return Promise.resolve();
  }
}

function JobCard(props: {
  id: string;
  /** The name saved in the notebook, shown only if the job cannot be loaded. */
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
  // A sweep keeps its id when it is rerun, but the kernel has the old trials.
  const isRerun = job.history.slice(0, -1).some(change => !isLive(change));
  const canPull = (isDetached || isRerun) && canLoadResults(job);
  return (
    <div
      className="jp-Jobs-card"
      role="group"
      aria-label={trans.__('Job %1', job.name)}
    >
      <div className="jp-Jobs-heading">
        <JobStatusLine job={job} />
        <JobActions job={job} place="card" />
      </div>
      <JobProgress job={job} />
      <div className="jp-Jobs-remarks">
        {isLost && <p className="jp-Jobs-notice">{lostNote}</p>}
        {(isDetached || isRerun) && <SweepCounts job={job} />}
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

/** Links to the latest job in a chain of restarts. */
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
      <Interpolated
        text={link => trans.__('Restarted as %1 (%2).', link, status)}
      >
        <JobLink id={id} command={CommandIDs.showPanel} />
      </Interpolated>{' '}
      {(isLive(job) || hasResults(job)) && <PullHint job={job} />}
    </p>
  );
}

function PullHint({ job: { id, trials } }: { job: IJob }) {
  const { trans } = useJobsContext();
  return (
    <>
      <Interpolated
        text={code =>
          trials
            ? trans.__('%1 loads its trials.', code)
            : trans.__('%1 loads its results.', code)
        }
      >
        <code>%job pull {id}</code>
      </Interpolated>
      <CommandButton command={CommandIDs.loadResults} args={{ id }} />
    </>
  );
}
