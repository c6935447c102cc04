import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';
import type { TranslationBundle } from '@jupyterlab/translation';
import {
  deleteIcon,
  downloadIcon,
  refreshIcon,
  stopIcon
} from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import { messageOf } from './client';
import { isJobId, isLive } from './job';
import { CommandIDs, type IJob, type IJobsModel } from './tokens';

type Args = ReadonlyPartialJSONObject;

/** Describes the argument that every command takes. */
export function describeArgs(
  trans: TranslationBundle,
  others: Args = {}
): Partial<CommandRegistry.Description> {
  const id = { type: 'string', description: trans.__('The id of the job') };
  return { args: { type: 'object', properties: { id, ...others } } };
}

/** Add the commands that act on a job. */
export function addJobCommands(
  commands: CommandRegistry,
  model: IJobsModel,
  trans: TranslationBundle
): void {
  const { client } = model;
  const restarting = new Set<string>();

  const jobOf = ({ id }: Args) => (isJobId(id) ? model.get(id) : null);

  /** The parts of a command that find its job and report its failure. */
  const action = (options: {
    failure: string;
    applies?: (job: IJob) => boolean;
    run: (job: IJob, args: Args) => Promise<void> | void;
  }) => ({
    describedBy: describeArgs(trans),
    isEnabled: (args: Args) => {
      const job = jobOf(args);
      const isConnected = model.connectionStatus === 'connected';
      return isConnected && !!job && (options.applies?.(job) ?? true);
    },
    execute: async (args: Args) => {
      const job = jobOf(args);
      try {
        if (job) {
          await options.run(job, args);
        }
      } catch (error) {
        await showErrorMessage(options.failure, messageOf(error));
      }
    }
  });

  commands.addCommand(CommandIDs.restart, {
    label: trans.__('Restart'),
    caption: trans.__('Run this job again with the same inputs'),
    icon: refreshIcon,
    ...action({
      failure: trans.__('Could not restart the job'),
      applies: job => !restarting.has(job.id),
      run: async job => {
        const question = {
          title: trans.__('Restart the job?'),
          body: trans.__(
            '“%1” has not ended. It will be stopped, then run again from the start.',
            job.name
          ),
          verb: trans.__('Restart')
        };
        if (isLive(job) && !(await confirm(question))) {
          return;
        }
        // Stopping takes a while, and a second click would make a second child.
        restarting.add(job.id);
        commands.notifyCommandChanged(CommandIDs.restart);
        try {
          await client.restart(job.id);
        } finally {
          restarting.delete(job.id);
          commands.notifyCommandChanged(CommandIDs.restart);
        }
      }
    })
  });

  const isStopping = (args: Args) => jobOf(args)?.status === 'stopping';
  const killLabel = (args: Args) =>
    isStopping(args) ? trans.__('Force Kill') : trans.__('Kill');

  commands.addCommand(CommandIDs.kill, {
    label: killLabel,
    caption: args =>
      isStopping(args)
        ? trans.__('End this job without waiting for it')
        : trans.__('Stop this job'),
    icon: stopIcon,
    ...action({
      failure: trans.__('Could not kill the job'),
      applies: isLive,
      run: async (job, args) => {
        const force = isStopping(args);
        const question = {
          title: trans.__('Kill the job?'),
          body: force
            ? trans.__(
                '“%1” is already stopping. It will end at once, with no time to clean up.',
                job.name
              )
            : trans.__('“%1” will be stopped. Its log is kept.', job.name),
          verb: killLabel(args)
        };
        if (await confirm(question)) {
          await client.kill(job.id, force);
        }
      }
    })
  });

  commands.addCommand(CommandIDs.remove, {
    label: trans.__('Delete'),
    caption: trans.__('Delete this job with its log and results'),
    icon: deleteIcon,
    ...action({
      failure: trans.__('Could not delete the job'),
      applies: job => !isLive(job),
      run: async job => {
        const question = {
          title: trans.__('Delete the job?'),
          body: trans.__(
            '“%1” will be deleted for good, with its log and results.',
            job.name
          ),
          verb: trans.__('Delete')
        };
        if (await confirm(question)) {
          await client.remove(job.id);
        }
      }
    })
  });

  commands.addCommand(CommandIDs.downloadLog, {
    label: ({ plain }) =>
      plain ? trans.__('Download Plain Log') : trans.__('Download Raw Log'),
    icon: downloadIcon,
    ...action({
      failure: trans.__('Could not download the log'),
      run: (job, { plain }) => download(client.logUrl(job.id, plain === true))
    }),
    describedBy: describeArgs(trans, {
      plain: {
        type: 'boolean',
        description: trans.__('Leave out colours and redrawn lines')
      }
    })
  });

  model.changed.connect(() => {
    const { downloadLog, kill, remove, restart } = CommandIDs;
    for (const id of [downloadLog, kill, remove, restart]) {
      commands.notifyCommandChanged(id);
    }
  });
}

async function confirm(question: {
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

/** The browser streams a link to disk, however large the file. */
function download(url: string): void {
  const link = document.createElement('a');
  link.href = url;
  link.download = '';
  link.click();
}
