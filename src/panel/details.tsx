/** The panel's section for the selected jobs. */

import React from 'react';

import { CommandButton } from '../components/actions';
import { useJob, useJobsContext, useSignal } from '../components/context';
import { JobSummary, NoJob } from '../components/summary';
import { RankSelect } from '../log/ranks';
import { LogView } from '../log/view';
import type { LogViewer } from '../log/viewer';
import { Trials } from '../sweep/trials';
import { CommandIDs } from '../tokens';
import { hasOutput, rankCount } from '../utils/job';
import type { JobSelection } from './selection';

/** Shows one selected job with its log or trials, or buttons for several. */
export function SelectionDetails(props: {
  selection: JobSelection;
  viewer: LogViewer;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { selection, viewer } = props;
  const ids = useSignal(selection.changed, () => selection.ids);
  const [id] = ids;
  if (ids.length > 1) {
    return (
      <div className="jp-Jobs-several">
        <p role="status">{trans.__('%1 jobs are selected.', ids.length)}</p>
        <CommandButton command={CommandIDs.kill} args={{ ids: [...ids] }} />
        <CommandButton command={CommandIDs.remove} args={{ ids: [...ids] }} />
      </div>
    );
  }
  return id ? (
    <JobDetails key={id} id={id} viewer={viewer} />
  ) : (
    <p className="jp-Jobs-placeholder">
      {trans.__('The log of the selected job shows here.')}
    </p>
  );
}

function JobDetails({ id, viewer }: { id: string; viewer: LogViewer }) {
  const job = useJob(id);
  const [rank, setRank] = React.useState<number>();
  return job ? (
    <>
      <JobSummary job={job} place="panel" rank={rank} />
      {rankCount(job) > 1 && hasOutput(job) && (
        <div className="jp-Jobs-toolbar">
          <RankSelect job={job} rank={rank} onChange={setRank} />
        </div>
      )}
      {hasOutput(job) ? (
        <LogView viewer={viewer} job={job} attempt="all" rank={rank} isNarrow />
      ) : (
        <Trials sweep={job} place="panel" />
      )}
    </>
  ) : (
    <NoJob id={id} job={job} />
  );
}
