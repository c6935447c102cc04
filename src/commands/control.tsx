/** The commands that restart, kill and delete jobs. */

import {
  deleteIcon,
  redoIcon,
  refreshIcon,
  stopIcon
} from '@jupyterlab/ui-components';
import React from 'react';

import type { IJob } from '../api';
import { messageOf } from '../api/client';
import { InstanceField, showForm, TimeLimitField } from '../components/form';
import type { IJobsContext } from '../context';
import { CommandIDs } from '../tokens';
import { formatDuration } from '../utils/format';
import { hasResults, isLive, isTopLevel } from '../utils/job';
import {
  addJobCommand,
  addJobsCommand,
  type Args,
  confirm,
  jobsOf,
  shortOrLongLabel
} from './helpers';

export function addControlCommands(context: IJobsContext): void {
  addRestart(context);
  addRerunFailed(context);
  addKill(context);
  addDelete(context);
}

function addRestart(context: IJobsContext): void {
  const { commands, model, trans } = context;
  // A restart first waits for the job to stop. A second click in that time
  // would start a second copy.
  const restarting = new Set<string>();

  addJobCommand(context, CommandIDs.restart, {
    label: shortOrLongLabel(trans.__('Restart…'), trans.__('Restart Job…')),
    caption: trans.__('Run this job again with the same inputs'),
    icon: refreshIcon,
    errorTitle: trans.__('Could not restart the job'),
    isEnabledFor: job => !restarting.has(job.id),
    run: async job => {
      restarting.add(job.id);
      try {
        await askAndRestart(job);
      } finally {
        restarting.delete(job.id);
        commands.notifyCommandChanged(CommandIDs.restart);
      }
    }
  });

  async function askAndRestart(job: IJob): Promise<void> {
    const [{ instances }, spec] = await Promise.all([
      model.client.listing('instances'),
      model.client.part(job.id, 'spec')
    ]);
    const asBefore = (what: string) => trans.__('As before (%1)', what);
    const limit = spec.timeout && formatDuration(spec.timeout * 1000, trans);
    await showForm(context, {
      title: trans.__('Restart the job?'),
      acceptLabel: trans.__('Restart'),
      isDestructive: isLive(job),
      initial: { instance: '', timeout: '' },
      fields: (values, change) => (
        <>
          <p>
            {isLive(job)
              ? trans.__(
                  '“%1” has not ended. It will be stopped, then run again from the start.',
                  job.name
                )
              : trans.__(
                  '“%1” will run again with the same inputs.',
                  job.name
                )}{' '}
            {job.trials &&
              trans.__('That is every trial, also those that completed.')}
          </p>
          <InstanceField
            instances={instances}
            emptyLabel={asBefore(job.instance ?? job.backend)}
            value={values.instance}
            onChange={instance => change({ instance })}
          />
          <TimeLimitField
            placeholder={asBefore(limit || trans.__('none given'))}
            value={values.timeout}
            onChange={timeout => change({ timeout })}
          />
        </>
      ),
      submit: async ({ instance, timeout }) => {
        commands.notifyCommandChanged(CommandIDs.restart);
        await model.client.restart(job.id, {
          placement: instance ? { instances: [instance] } : undefined,
          timeout: timeout.trim() || undefined
        });
      }
    });
  }
}

function addRerunFailed(context: IJobsContext): void {
  const { model, trans } = context;
  addJobCommand(context, CommandIDs.rerunFailed, {
    label: shortOrLongLabel(
      trans.__('Rerun Failed'),
      trans.__('Rerun Failed Trials')
    ),
    caption: trans.__('Run the failed and the stopped trials again'),
    icon: redoIcon,
    errorTitle: trans.__('Could not rerun the trials'),
    isVisibleFor: job => job.trials !== null,
    isEnabledFor: ({ trials, status }) =>
      status !== 'stopping' && !!trials && trials.failed + trials.stopped > 0,
    run: ({ id }) => model.client.restart(id, { failed: true })
  });
}

function addKill(context: IJobsContext): void {
  const { model, trans } = context;
  const isStopping = (jobs: IJob[]) =>
    jobs.length > 0 && jobs.every(job => job.status === 'stopping');
  const isForced = (args: Args) =>
    isStopping(jobsOf(context, args).filter(isLive));

  addJobsCommand(context, CommandIDs.kill, {
    label: args =>
      isForced(args)
        ? shortOrLongLabel(
            trans.__('Force Kill'),
            trans.__('Force Kill Job')
          )(args)
        : shortOrLongLabel(trans.__('Kill'), trans.__('Kill Job'))(args),
    caption: args =>
      isForced(args)
        ? trans.__('End without waiting')
        : trans.__('Stop, and keep the log'),
    icon: stopIcon,
    errorTitle: trans.__('Could not kill the job'),
    args: { ids: ['array', trans.__('The ids of several jobs')] },
    isEnabledFor: isLive,
    run: async jobs => {
      const force = isStopping(jobs);
      const question = {
        title: trans._n('Kill the job?', 'Kill %1 jobs?', jobs.length),
        body: force
          ? trans.__(
              '%1 will end at once, with no time to clean up.',
              formatNames(context, jobs)
            )
          : trans.__(
              '%1 will be stopped. Logs are kept.',
              formatNames(context, jobs)
            ),
        acceptLabel: force ? trans.__('Force Kill') : trans.__('Kill')
      };
      if (await confirm(question)) {
        await applyToAll(jobs, ({ id }) => model.client.kill(id, force));
      }
    }
  });
}

function addDelete(context: IJobsContext): void {
  const { model, trans } = context;
  addJobsCommand(context, CommandIDs.remove, {
    label: shortOrLongLabel(trans.__('Delete'), trans.__('Delete Job')),
    caption: trans.__('Delete, with the log and the results'),
    icon: deleteIcon,
    errorTitle: trans.__('Could not delete the job'),
    args: { ids: ['array', trans.__('The ids of several jobs')] },
    isVisibleFor: isTopLevel,
    isEnabledFor: job => !isLive(job),
    run: async jobs => {
      const unpulled = jobs.filter(
        job =>
          (job.trials ? job.trials.completed > 0 : hasResults(job)) &&
          !job.pulled
      ).length;
      const body = [
        trans.__(
          '%1 will be deleted for good, with logs and results.',
          formatNames(context, jobs)
        ),
        unpulled > 0 &&
          trans._n(
            'The results of %1 job were never brought back.',
            'The results of %1 jobs were never brought back.',
            unpulled
          )
      ];
      const question = {
        title: trans._n('Delete the job?', 'Delete %1 jobs?', jobs.length),
        body: body.filter(Boolean).join(' '),
        acceptLabel: trans.__('Delete')
      };
      if (await confirm(question)) {
        await applyToAll(jobs, ({ id }) => model.client.remove(id));
      }
    }
  });
}

/** The names of the first three jobs, and how many more there are. */
function formatNames({ trans }: IJobsContext, jobs: IJob[]): string {
  const named = jobs
    .slice(0, 3)
    .map(({ name, trials }) =>
      trials ? trans.__('“%1” and its trials', name) : trans.__('“%1”', name)
    );
  const others = jobs.length - named.length;
  return others > 0
    ? trans.__('%1 and %2 more', named.join(', '), others)
    : named.join(', ');
}

/**
 * Act on every job even if some fail, and then throw their errors. The last job
 * goes first, so that killing a running job does not start a queued one.
 */
async function applyToAll(
  jobs: IJob[],
  act: (job: IJob) => Promise<unknown>
): Promise<void> {
  const failures = new Set<string>();
  for (const job of [...jobs].reverse()) {
    await act(job).catch((error: unknown) => failures.add(messageOf(error)));
  }
  if (failures.size > 0) {
    throw new Error([...failures].slice(0, 5).join(' '));
  }
}
