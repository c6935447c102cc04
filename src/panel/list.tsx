/** The panel's section for the list of jobs and its filters. */

import React from 'react';

import { ActionButton, CommandButton } from '../components/actions';
import { ConnectionAlert } from '../components/connection';
import { useJobsContext, useModel, useSignal } from '../components/context';
import { useListing } from '../components/fetch';
import { CommandIDs } from '../tokens';
import { statusLabels } from '../utils/format';
import { jobsIcon } from '../utils/icons';
import type { JobListModel } from './listmodel';
import { Rows } from './rows';
import type { JobSelection } from './selection';

const EXAMPLE = `%%remote_job\nmodel.fit(X, y)`;
const STATUSES = [
  'running',
  'queued',
  'completed',
  'failed',
  'stopped'
] as const;

/** The filters and the rows, or a message if there are no rows. */
export function JobList(props: {
  listModel: JobListModel;
  selection: JobSelection;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { listModel } = props;
  const jobs = useSignal(listModel.changed, () => listModel.jobs);
  const status = useModel(model => model.connectionStatus);
  const isEmpty = jobs.length === 0 && listModel.isLoaded && !listModel.hasMore;
  const isLoading =
    jobs.length === 0 && !listModel.isLoaded && !listModel.error;
  return (
    <>
      <ConnectionAlert />
      {(jobs.length > 0 || listModel.isFiltered || !listModel.isLoaded) && (
        <Filters listModel={listModel} />
      )}
      {listModel.error && status === 'connected' && (
        <p className="jp-Jobs-alert" role="alert">
          {listModel.error}{' '}
          <button
            className="jp-Jobs-link"
            onClick={() => listModel.setFilter({})}
          >
            {trans.__('Try again')}
          </button>
        </p>
      )}
      <div className="jp-Jobs-listHost" data-connection={status}>
        {(jobs.length > 0 || listModel.hasMore) && (
          <Rows jobs={jobs} {...props} />
        )}
        {isLoading && status !== 'disconnected' && (
          <p className="jp-Jobs-placeholder" role="status">
            {trans.__('Loading jobs…')}
          </p>
        )}
        {isEmpty &&
          (listModel.isFiltered ? (
            <NoMatch listModel={listModel} />
          ) : (
            <HowToStart />
          ))}
      </div>
    </>
  );
}

function Filters({ listModel }: { listModel: JobListModel }) {
  const { trans } = useJobsContext();
  const filter = useSignal(listModel.changed, () => listModel.filter);
  const configured = useListing('configuration').value?.backends ?? {};
  const backends = [
    ...new Set([...Object.keys(configured), ...listModel.backends])
  ];
  const labels = statusLabels(trans);
  const onStatus = (value: string) =>
    listModel.setFilter({
      active: value === 'active' || undefined,
      status: STATUSES.find(status => status === value)
    });
  return (
    <div
      className="jp-Jobs-filters"
      role="search"
      aria-label={trans.__('Jobs')}
    >
      <input
        type="search"
        aria-label={trans.__('Search jobs')}
        placeholder={trans.__('Search jobs')}
        value={filter.search ?? ''}
        onChange={event => listModel.setFilter({ search: event.target.value })}
      />
      <CommandButton
        command={CommandIDs.toggleThisNotebook}
        name={trans.__('Only jobs of this notebook')}
      />
      <select
        aria-label={trans.__('Status')}
        value={filter.active ? 'active' : (filter.status ?? '')}
        onChange={event => onStatus(event.target.value)}
      >
        <option value="">{trans.__('Any status')}</option>
        <option value="active">{trans.__('Not ended')}</option>
        {STATUSES.map(status => (
          <option key={status} value={status}>
            {labels[status]}
          </option>
        ))}
      </select>
      <select
        aria-label={trans.__('Backend')}
        value={filter.backend ?? ''}
        onChange={event =>
          listModel.setFilter({ backend: event.target.value || undefined })
        }
      >
        <option value="">{trans.__('Any backend')}</option>
        {backends.map(name => (
          <option key={name}>{name}</option>
        ))}
      </select>
      {filter.notebook && (
        <p className="jp-Jobs-muted">
          {trans.__('From %1', filter.notebook.split('/').at(-1))}
        </p>
      )}
    </div>
  );
}

function NoMatch({ listModel }: { listModel: JobListModel }) {
  const { trans } = useJobsContext();
  return (
    <p className="jp-Jobs-placeholder" role="status">
      {trans.__('No job matches.')}{' '}
      <ActionButton
        label={trans.__('Clear Filters')}
        onClick={() => listModel.clearFilter()}
      />
    </p>
  );
}

function HowToStart() {
  const { trans } = useJobsContext();
  return (
    <div className="jp-Jobs-empty">
      <jobsIcon.react className="jp-Jobs-emptyIcon" width="40px" />
      <h3>{trans.__('No jobs yet')}</h3>
      <p>
        {trans.__(
          'Choose “Run as Job” on a cell or a file, or start a cell with the magic:'
        )}
      </p>
      <pre className="jp-Jobs-code">{EXAMPLE}</pre>
    </div>
  );
}
