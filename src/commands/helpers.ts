/** Helpers for defining commands, and the dialogs that commands share. */

import {
  Dialog,
  type ICommandPalette,
  InputDialog,
  showDialog,
  showErrorMessage
} from '@jupyterlab/apputils';
import type { CommandRegistry } from '@lumino/commands';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import type { IJob } from '../api';
import { messageOf } from '../api/client';
import type { IJobsContext } from '../context';
import { isJobId } from '../utils/job';

export type Args = ReadonlyPartialJSONObject;

type Options = Omit<CommandRegistry.ICommandOptions, 'execute'> & {
  /** The title of the dialog that shows an error. */
  errorTitle?: string;
  /** The JSON type and the meaning of each argument. */
  args?: Record<string, [type: string, description: string]>;
};

type JobOptions = Options & {
  /** Buttons and menus hide the command for other jobs. The palette never does. */
  isVisibleFor?: (job: IJob) => boolean;
};

/** Add a command that describes its arguments and shows its errors. */
export function addCommand(
  { commands, trans }: IJobsContext,
  id: string,
  options: Options & { run: (args: Args) => unknown }
): void {
  const properties = Object.entries(options.args ?? {}).map(
    ([name, [type, description]]) => [name, { type, description }] as const
  );
  commands.addCommand(id, {
    ...options,
    describedBy: {
      args: { type: 'object', properties: Object.fromEntries(properties) }
    },
    execute: async args => {
      try {
        return await options.run(args);
      } catch (error) {
        const title = options.errorTitle ?? trans.__('Error');
        await showErrorMessage(title, messageOf(error));
      }
    }
  });
}

/** Add a command that is disabled while the service is disconnected. */
export function addServiceCommand(
  context: IJobsContext,
  id: string,
  options: Options & { run: (args: Args) => unknown }
): void {
  const { commands, model } = context;
  const isEnabled = () => model.connectionStatus !== 'disconnected';
  addCommand(context, id, { isEnabled, ...options });
  model.changed.connect(() => commands.notifyCommandChanged(id));
}

/** List commands in the palette, skipping those that are not registered. */
export function addToPalette(
  { commands, trans }: IJobsContext,
  palette: ICommandPalette | null,
  items: readonly (string | { command: string; args: Args })[]
): void {
  for (const item of items) {
    const { command, args } =
      typeof item === 'string' ? { command: item, args: {} } : item;
    if (commands.hasCommand(command)) {
      palette?.addItem({
        command,
        args: { ...args, isPalette: true },
        category: trans.__('Jobs')
      });
    }
  }
}

/** The job ids in a command's arguments, or else those of the focused view. */
export function idsOf(context: IJobsContext, { id, ids }: Args): string[] {
  const given: unknown = ids ?? id ?? context.currentIds();
  return [given].flat().filter(isJobId);
}

/** The known jobs among `idsOf`. */
export function jobsOf(context: IJobsContext, args: Args): IJob[] {
  return idsOf(context, args).flatMap(id => context.model.get(id) ?? []);
}

/** Add a command that acts on all the given jobs for which it is enabled. */
export function addJobsCommand(
  context: IJobsContext,
  id: string,
  options: JobOptions & {
    isEnabledFor: (job: IJob, args: Args) => boolean;
    run: (jobs: [IJob, ...IJob[]], args: Args) => unknown;
  }
): void {
  const { model, trans } = context;
  const { isVisibleFor = () => true } = options;
  const chosen = (args: Args) =>
    jobsOf(context, args).filter(
      job => isVisibleFor(job) && options.isEnabledFor(job, args)
    );
  addServiceCommand(context, id, {
    isVisible: args => !args.id || jobsOf(context, args).every(isVisibleFor),
    ...options,
    args: { id: ['string', trans.__('The id of the job')], ...options.args },
    isEnabled: args =>
      model.connectionStatus === 'connected' && chosen(args).length > 0,
    run: async args => {
      await Promise.all(idsOf(context, args).map(each => model.lookUp(each)));
      const [first, ...others] = chosen(args);
      return first && options.run([first, ...others], args);
    }
  });
}

/**
 * Add a command that acts on one job, and is disabled if several are selected.
 */
export function addJobCommand(
  context: IJobsContext,
  id: string,
  options: JobOptions & {
    isEnabledFor?: (job: IJob) => boolean;
    run: (job: IJob, args: Args) => unknown;
  }
): void {
  addJobsCommand(context, id, {
    ...options,
    isEnabledFor: (job, args) =>
      idsOf(context, args).length === 1 &&
      (options.isEnabledFor?.(job) ?? true),
    run: ([job], args) => options.run(job, args)
  });
}

/** A label that is short next to a job, and long in the palette. */
export function shortOrLongLabel(short: string, long: string) {
  return ({ id, ids }: Args): string => ((id ?? ids) ? short : long);
}

/** Ask before a destructive action. Cancel is the default button. */
export async function confirm(question: {
  title: string;
  body: string;
  acceptLabel: string;
}): Promise<boolean> {
  const { button } = await showDialog({
    title: question.title,
    body: question.body,
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: question.acceptLabel })
    ],
    defaultButton: 0
  });
  return button.accept;
}

/**
 * Let the user pick one of some values from a list. The result is wrapped, so
 * that a value of undefined can be told from a cancelled dialog.
 */
export async function chooseItem<T>(
  title: string,
  values: readonly T[],
  label: (value: T) => string
): Promise<{ value: T } | undefined> {
  const items = values.map(label);
  const { value } = await InputDialog.getItem({ title, items });
  return values.map(value => ({ value }))[items.indexOf(value ?? '')];
}
