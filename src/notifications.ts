/** Notifications about jobs that end or stall. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';

import type { IJob } from './api';
import { IJobsContext } from './context';
import { CommandIDs, type IJobChange } from './tokens';
import { formatDuration, formatTrialCounts } from './utils/format';
import { canLoadResults, isLive, isTopLevel } from './utils/job';

/** Jobs that end within this time of each other share a notification. */
const BATCH_MS = 1000;
const SUCCESS_MS = 15_000;
const MAX_NAME_LENGTH = 40;

export const notificationsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:notifications',
  description: 'Says when a long or detached job ends, and when a job stalls.',
  autoStart: true,
  requires: [IJobsContext],
  activate: (_, context: IJobsContext) => {
    const ended: IJob[] = [];
    context.model.jobChanged.connect((_, change) => {
      if (shouldNotifyOfEnd(context, change) && ended.push(change.job) === 1) {
        setTimeout(() => notifyEnded(context, ended.splice(0)), BATCH_MS);
      }
    });
    warnAboutStalls(context);
  }
};

/** Show a warning while a job is stalled, and dismiss it afterwards. */
function warnAboutStalls(context: IJobsContext): void {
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
      isTopLevel(job) &&
      settings.values.notifyStalled
    ) {
      const message = trans.__(
        '“%1” has stalled: it prints and reports nothing.',
        shortName(job)
      );
      const options = {
        autoClose: false as const,
        actions: notificationActions(context, job)
      };
      warnings.set(job.id, Notification.warning(message, options));
    }
  });
}

/** The time until the job ended, by default from its submission. */
function elapsedMs(
  { created_at, finished_at }: IJob,
  from = created_at
): number {
  return Date.parse(finished_at ?? from) - Date.parse(from);
}

/** Whether a long or detached job has just ended, and not by being killed. */
function shouldNotifyOfEnd(
  { settings }: IJobsContext,
  { job, before }: IJobChange
): boolean {
  const { notifyAfterSeconds, notifyDetached, notifyLong } = settings.values;
  const isLong = elapsedMs(job) >= 1000 * notifyAfterSeconds;
  const hasJustEnded = before !== undefined && isLive(before) && !isLive(job);
  return (
    hasJustEnded &&
    isTopLevel(job) &&
    job.reason !== 'killed' &&
    ((notifyLong && isLong) || (notifyDetached && job.detached))
  );
}

/** Show one notification for all these jobs. */
function notifyEnded(context: IJobsContext, jobs: IJob[]): void {
  const { commands, trans } = context;
  const [job] = jobs;
  const failures = jobs.filter(
    ({ status, trials }) => status !== 'completed' || trials?.failed
  ).length;
  const notify = (message: string, actions: Notification.IAction[]) =>
    Notification.emit(message, failures ? 'error' : 'success', {
      autoClose: failures ? false : SUCCESS_MS,
      actions
    });
  if (job && jobs.length === 1) {
    const took = formatDuration(
      elapsedMs(job, job.started_at ?? undefined),
      trans
    );
    const message = failures
      ? trans.__('“%1” failed. %2', shortName(job), job.message ?? '')
      : trans.__('“%1” completed in %2.', shortName(job), took);
    const sweepMessage =
      job.status === 'completed' &&
      job.trials &&
      trans.__(
        '“%1” has ended: %2.',
        shortName(job),
        formatTrialCounts(job.trials, trans)
      );
    notify(sweepMessage || message, notificationActions(context, job));
  } else {
    const message = failures
      ? trans.__(
          '%1 jobs have ended, and %2 of them failed.',
          jobs.length,
          failures
        )
      : trans.__('%1 jobs completed.', jobs.length);
    const callback = () => void commands.execute(CommandIDs.showPanel);
    notify(message, [{ label: trans.__('Show Jobs'), callback }]);
  }
}

function notificationActions(
  { commands }: IJobsContext,
  job: IJob
): Notification.IAction[] {
  const args = { id: job.id };
  const loads = job.detached && canLoadResults(job);
  return [CommandIDs.open, ...(loads ? [CommandIDs.loadResults] : [])]
    .filter(command => commands.hasCommand(command))
    .map(command => ({
      label: commands.label(command, args),
      callback: () => void commands.execute(command, args)
    }));
}

/** The job's name, shortened, since a notification is cut at 140 characters. */
function shortName({ name }: IJob): string {
  return name.length > MAX_NAME_LENGTH
    ? `${name.slice(0, MAX_NAME_LENGTH - 1)}…`
    : name;
}
