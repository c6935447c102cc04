import { showErrorMessage } from '@jupyterlab/apputils';
import { Button } from '@jupyterlab/ui-components';
import React from 'react';

import { messageOf } from '../client';
import { jobsIcon } from '../icons';
import { CommandIDs, type IJob } from '../tokens';
import { openJobMenu } from './actions';
import { ConnectionAlert } from './connection';
import { useJobsContext, useModel } from './context';
import { JobFacts } from './facts';

const LOAD_EXAMPLE = `%load_ext jupyterlab_jobs`;
const JOB_EXAMPLE = `%%remote_job\nmodel.fit(X, y)`;

interface IListProps {
  selectedId: string | null;
  onSelect: (id: string) => void;
}

/** The list of jobs, or why there is none. */
export function JobList(props: IListProps): React.JSX.Element {
  const { trans } = useJobsContext();
  const jobs = useModel(model => model.jobs);
  const status = useModel(model => model.connectionStatus);
  const hasOlder = useModel(model => model.hasOlder);
  return (
    <>
      <ConnectionAlert />
      <div className="jp-Jobs-scroller" data-connection={status}>
        {jobs.length > 0 && <Rows jobs={jobs} {...props} />}
        {status === 'connecting' && (
          <p className="jp-Jobs-placeholder" role="status">
            {trans.__('Loading jobs…')}
          </p>
        )}
        {status === 'connected' &&
          (hasOlder ? <OlderButton /> : jobs.length === 0 && <HowToStart />)}
      </div>
    </>
  );
}

function rowId(jobId: string): string {
  return `jp-Jobs-row-${jobId}`;
}

function Rows(props: IListProps & { jobs: readonly IJob[] }) {
  const { commands, trans } = useJobsContext();
  const { jobs, selectedId, onSelect } = props;
  const index = jobs.findIndex(job => job.id === selectedId);
  const selected = jobs[index];

  React.useEffect(() => {
    if (selectedId) {
      const row = document.getElementById(rowId(selectedId));
      row?.scrollIntoView({ block: 'nearest' });
    }
  }, [selectedId]);

  const onKeyDown = (event: React.KeyboardEvent) => {
    const moves: Record<string, IJob | undefined> = {
      ArrowUp: jobs[index - 1],
      ArrowDown: jobs[index + 1],
      Home: jobs[0],
      End: jobs.at(-1)
    };
    const target = moves[event.key];
    if (target) {
      event.preventDefault();
      onSelect(target.id);
    } else if (event.key === 'Enter' && selected) {
      void commands.execute(CommandIDs.openLog, { id: selected.id });
    }
  };

  // A right click has selected its row by now, and the menu key has no row.
  const onContextMenu = (event: React.MouseEvent) => {
    if (selected && !event.shiftKey) {
      event.preventDefault();
      event.stopPropagation();
      openJobMenu(commands, selected.id, event.nativeEvent);
    }
  };

  return (
    <ul
      className="jp-Jobs-list"
      role="listbox"
      tabIndex={0}
      aria-label={trans.__('Jobs')}
      aria-activedescendant={selected && rowId(selected.id)}
      onKeyDown={onKeyDown}
      onContextMenu={onContextMenu}
    >
      {jobs.map(job => (
        <Row
          key={job.id}
          job={job}
          isSelected={job === selected}
          onSelect={onSelect}
        />
      ))}
    </ul>
  );
}

const Row = React.memo(function Row(props: {
  job: IJob;
  isSelected: boolean;
  onSelect: (id: string) => void;
}) {
  const { commands } = useJobsContext();
  const { id } = props.job;
  return (
    <li
      id={rowId(id)}
      className="jp-Jobs-row"
      role="option"
      aria-selected={props.isSelected}
      onMouseDown={() => props.onSelect(id)}
      onDoubleClick={() => void commands.execute(CommandIDs.openLog, { id })}
    >
      <JobFacts job={props.job} />
    </li>
  );
});

function OlderButton() {
  const { model, trans } = useJobsContext();
  const report = (error: unknown) =>
    showErrorMessage(trans.__('Could not list older jobs'), messageOf(error));
  return (
    <Button
      className="jp-Jobs-older"
      minimal
      onClick={() => void model.loadOlder().catch(report)}
    >
      {trans.__('Show older jobs')}
    </Button>
  );
}

function HowToStart() {
  const { trans } = useJobsContext();
  return (
    <div className="jp-Jobs-empty">
      <jobsIcon.react className="jp-Jobs-emptyIcon" width="40px" />
      <h3>{trans.__('No jobs yet')}</h3>
      <p>{trans.__('Load the extension in a notebook:')}</p>
      <pre>{LOAD_EXAMPLE}</pre>
      <p>{trans.__('Then run any cell as a job:')}</p>
      <pre>{JOB_EXAMPLE}</pre>
    </div>
  );
}
