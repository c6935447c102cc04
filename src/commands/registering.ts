import {
  Dialog,
  type ICommandPalette,
  showDialog,
  showErrorMessage
} from '@jupyterlab/apputils';
import type { CommandRegistry } from '@lumino/commands';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import type { IJob } from '../api';
import { messageOf } from '../client';
import type { IJobsContext } from '../context';
import { isJobId } from '../job';

export type Args = ReadonlyPartialJSONObject;

type Options = Omit<CommandRegistry.ICommandOptions, 'execute'> & {
  /** The title of the dialog that shows an error. */
  failure?: string;
  /** The JSON type and the meaning of each argument. */
  args?: Record<string, [type: string, description: string]>;
};

type JobOptions = Options & {
  /** For another kind of job the command is hidden, but in the palette. */
  suits?: (job: IJob) => boolean;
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
        const title = options.failure ?? trans.__('Error');
        await showErrorMessage(title, messageOf(error));
      }
    }
  });
}

/** Add a command that is of no use without the service. */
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

export function idsOf(context: IJobsContext, { id, ids }: Args): string[] {
  const given: unknown = ids ?? id ?? context.currentIds();
  return [given].flat().filter(isJobId);
}

export function jobsOf(context: IJobsContext, args: Args): IJob[] {
  return idsOf(context, args).flatMap(id => context.model.get(id) ?? []);
}

/** Add a command that acts on those of the jobs to which it applies. */
export function addJobsCommand(
  context: IJobsContext,
  id: string,
  options: JobOptions & {
    applies: (job: IJob, args: Args) => boolean;
    run: (jobs: [IJob, ...IJob[]], args: Args) => unknown;
  }
): void {
  const { model, trans } = context;
  const { suits = () => true } = options;
  const chosen = (args: Args) =>
    jobsOf(context, args).filter(
      job => suits(job) && options.applies(job, args)
    );
  addServiceCommand(context, id, {
    isVisible: args => !args.id || jobsOf(context, args).every(suits),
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

/** Add a command that acts on one job, and never on one of several. */
export function addJobCommand(
  context: IJobsContext,
  id: string,
  options: JobOptions & {
    applies?: (job: IJob) => boolean;
    run: (job: IJob, args: Args) => unknown;
  }
): void {
  addJobsCommand(context, id, {
    ...options,
    applies: (job, args) =>
      idsOf(context, args).length === 1 && (options.applies?.(job) ?? true),
    run: ([job], args) => options.run(job, args)
  });
}

/** A button or a menu beside a job says less than the palette has to. */
export function labelled(beside: string, alone: string) {
  return ({ id, ids }: Args): string => ((id ?? ids) ? beside : alone);
}

export async function confirm(question: {
  title: string;
  body: string;
  verb: string;
}): Promise<boolean> {
  const { button } = await showDialog({
    title: question.title,
    body: question.body,
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: question.verb })
    ],
    defaultButton: 0
  });
  return button.accept;
}
