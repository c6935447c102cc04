import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';
import { IStatusBar } from '@jupyterlab/statusbar';
import React from 'react';

import type { IJob } from './api';
import { JobsWidget, useJobsContext, useModel } from './components/context';
import { IJobsContext } from './context';
import { formatDuration, formatTally } from './format';
import { jobsIcon } from './icons';
import { canLoad, isLive, standsAlone } from './job';
import { CommandIDs, type IJobChange } from './tokens';

/** Jobs that end within this time of each other share a notification. */
const GATHER_MS = 1000;
const SUCCESS_MS = 15_000;
const LONGEST_NAME = 40;

export const statusPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:status',
  description: 'Counts the live jobs in the status bar.',
  autoStart: true,
  requires: [IJobsContext],
  optional: [IStatusBar],
  activate: (_, context: IJobsContext, statusBar: IStatusBar | null) => {
    const { model, settings } = context;
    const isActive = () =>
      settings.values.showStatus &&
      model.connectionStatus === 'connected' &&
      model.live.length > 0;
    const item = new JobsWidget(context, <Count />);
    const update = () => item.setHidden(!isActive());
    statusBar?.registerStatusItem(statusPlugin.id, {
      item,
      align: 'left',
      rank: 2,
      isActive
    });
    model.changed.connect(update);
    settings.changed.connect(update);
  }
};

function Count() {
  const { commands, trans } = useJobsContext();
  const live = useModel(model => model.live).filter(standsAlone);
  const queued = live.filter(job => job.status === 'queued').length;
  const running = live.length - queued;
  const text = [
    running > 0 && trans.__('%1 running', running),
    queued > 0 && trans.__('%1 queued', queued)
  ]
    .filter(Boolean)
    .join(', ');
  return (
    <button
      className="jp-Jobs-statusItem"
      aria-label={trans.__('Jobs: %1', text)}
      title={trans.__('Show Jobs')}
      onClick={() => void commands.execute(CommandIDs.showPanel)}
    >
      <jobsIcon.react tag="span" aria-hidden="true" />
      {text}
    </button>
  );
}

export const notificationsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:notifications',
  description: 'Says when a long or detached job ends, and when a job stalls.',
  autoStart: true,
  requires: [IJobsContext],
  activate: (_, context: IJobsContext) => {
    const ended: IJob[] = [];
    context.model.jobChanged.connect((_, change) => {
      if (isNoteworthyEnd(context, change) && ended.push(change.job) === 1) {
        setTimeout(() => tellOfEnds(context, ended.splice(0)), GATHER_MS);
      }
    });
    warnOfStalls(context);
  }
};

/** A warning stays for as long as it is true. */
function warnOfStalls(context: IJobsContext): void {
  const { model, settings, trans } = context;
  const warnings = new Map<string, string>();
  model.jobChanged.connect((_, { job }) => {
    const isStalled = job.status === 'running' && job.reason === 'stalled';
    const warning = warnings.get(job.id);
    if (warning && !isStalled) {
      Notification.dismiss(warning);
      warnings.delete(job.id);
    } else if (
      !warning &&
      isStalled &&
      standsAlone(job) &&
      settings.values.notifyStalled
    ) {
      const message = trans.__(
        '“%1” has stalled: it prints and reports nothing.',
        shortName(job)
      );
      const options = {
        autoClose: false as const,
        actions: actionsOn(context, job)
      };
      warnings.set(job.id, Notification.warning(message, options));
    }
  });
}

function millisecondsOf(
  { created_at, finished_at }: IJob,
  from = created_at
): number {
  return Date.parse(finished_at ?? from) - Date.parse(from);
}

/** Whoever killed a job knows it. */
function isNoteworthyEnd(
  { settings }: IJobsContext,
  { job, before }: IJobChange
): boolean {
  const { notifyAfterSeconds, notifyDetached, notifyLong } = settings.values;
  const isLong = millisecondsOf(job) >= 1000 * notifyAfterSeconds;
  const hasJustEnded = before !== undefined && isLive(before) && !isLive(job);
  return (
    hasJustEnded &&
    standsAlone(job) &&
    job.reason !== 'killed' &&
    ((notifyLong && isLong) || (notifyDetached && job.detached))
  );
}

function tellOfEnds(context: IJobsContext, jobs: IJob[]): void {
  const { commands, trans } = context;
  const [job] = jobs;
  const failures = jobs.filter(
    ({ status, trials }) => status !== 'completed' || trials?.failed
  ).length;
  const tell = (message: string, actions: Notification.IAction[]) =>
    Notification.emit(message, failures ? 'error' : 'success', {
      autoClose: failures ? false : SUCCESS_MS,
      actions
    });
  if (job && jobs.length === 1) {
    const took = formatDuration(
      millisecondsOf(job, job.started_at ?? undefined),
      trans
    );
    const message = failures
      ? trans.__('“%1” failed. %2', shortName(job), job.message ?? '')
      : trans.__('“%1” completed in %2.', shortName(job), took);
    const tally =
      job.status === 'completed' &&
      job.trials &&
      trans.__(
        '“%1” has ended: %2.',
        shortName(job),
        formatTally(job.trials, trans)
      );
    tell(tally || message, actionsOn(context, job));
  } else {
    const message = failures
      ? trans.__(
          '%1 jobs have ended, and %2 of them failed.',
          jobs.length,
          failures
        )
      : trans.__('%1 jobs completed.', jobs.length);
    const callback = () => void commands.execute(CommandIDs.showPanel);
    tell(message, [{ label: trans.__('Show Jobs'), callback }]);
  }
}

function actionsOn(
  { commands }: IJobsContext,
  job: IJob
): Notification.IAction[] {
  const args = { id: job.id };
  const loads = job.detached && canLoad(job);
  return [CommandIDs.open, ...(loads ? [CommandIDs.loadResults] : [])]
    .filter(command => commands.hasCommand(command))
    .map(command => ({
      label: commands.label(command, args),
      callback: () => void commands.execute(command, args)
    }));
}

/** A notification is cut at 140 characters, and the cause matters more. */
function shortName({ name }: IJob): string {
  return name.length > LONGEST_NAME
    ? `${name.slice(0, LONGEST_NAME - 1)}…`
    : name;
}
