/** The panel's section for schedules. */

import React from 'react';

import type { ISchedule } from '../api';
import { CommandButton } from '../components/actions';
import { useJobsContext } from '../components/context';
import { Loaded, useListing } from '../components/fetch';
import { Interpolated, JobLink, Notice } from '../components/text';
import { CommandIDs } from '../tokens';
import { formatDateTime } from '../utils/format';

export function Schedules(): React.JSX.Element {
  const { trans } = useJobsContext();
  const fetched = useListing('schedules', { type: 'schedule' });
  return (
    <Loaded from={fetched}>
      {({ schedules }) =>
        schedules.length === 0 ? (
          <p className="jp-Jobs-placeholder">
            {trans.__(
              'No schedules. “Run as Job” on a file makes one, and so does --cron on a cell.'
            )}
          </p>
        ) : (
          <ul className="jp-Jobs-entries" aria-label={trans.__('Schedules')}>
            {schedules.map(schedule => (
              <Entry key={schedule.id} schedule={schedule} />
            ))}
          </ul>
        )
      }
    </Loaded>
  );
}

function Entry({ schedule }: { schedule: ISchedule }) {
  const { trans } = useJobsContext();
  const { id, name, paused, last_job, message } = schedule;
  const [next] = schedule.next_runs;
  return (
    <li>
      <div className="jp-Jobs-entryHead">
        <span className="jp-Jobs-name" title={name}>
          {name}
        </span>
        <CommandButton
          command={CommandIDs.pauseSchedule}
          args={{ schedule: id, resume: paused }}
          name={
            paused ? trans.__('Resume %1', name) : trans.__('Pause %1', name)
          }
        />
        <CommandButton
          command={CommandIDs.deleteSchedule}
          args={{ schedule: id }}
          name={trans.__('Delete %1', name)}
        />
      </div>
      <p>
        {paused
          ? trans.__('Paused')
          : next && trans.__('Next run %1', formatDateTime(next))}
      </p>
      <p className="jp-Jobs-muted">
        <code>{schedule.cron}</code> {schedule.timezone}
      </p>
      {last_job && (
        <p className="jp-Jobs-muted">
          <Interpolated text={link => trans.__('Last run %1', link)}>
            <JobLink id={last_job} command={CommandIDs.open} />
          </Interpolated>
        </p>
      )}
      <Notice text={message} />
    </li>
  );
}
