import React from 'react';

import { CommandButton } from '../components/actions';
import { useJob, useJobsContext, useSignal } from '../components/context';
import { JobSummary, NoJob } from '../components/summary';
import { LogView } from '../log/view';
import type { LogViewer } from '../log/viewer';
import { CommandIDs } from '../tokens';
import type { JobSelection } from './selection';

/** The selected job with the end of its log, or what can be done to several. */
export function Selected(props: {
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
    <One id={id} viewer={viewer} />
  ) : (
    <p className="jp-Jobs-placeholder">
      {trans.__('The log of the selected job shows here.')}
    </p>
  );
}

function One({ id, viewer }: { id: string; viewer: LogViewer }) {
  const job = useJob(id);
  return job ? (
    <>
      <JobSummary job={job} place="panel" />
      <LogView viewer={viewer} job={job} attempt="all" isNarrow />
    </>
  ) : (
    <NoJob id={id} job={job} />
  );
}
