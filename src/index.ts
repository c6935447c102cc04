import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import {
  ICommandPalette,
  IThemeManager,
  WidgetTracker
} from '@jupyterlab/apputils';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ITranslator, nullTranslator } from '@jupyterlab/translation';
import { launchIcon, listIcon } from '@jupyterlab/ui-components';

import { JobsClient } from './client';
import { addJobCommands, describeArgs } from './commands';
import type { IJobsContext } from './components/context';
import { isJobId } from './job';
import { JobsModel } from './model';
import { CommandIDs, IJobsModel } from './tokens';
import { JOB_MIME_TYPE, RenderedJob } from './widgets/card';
import { JobPage } from './widgets/page';
import { JobsPanel } from './widgets/panel';

export * from './tokens';

function loadBundle(translator: ITranslator | null) {
  return (translator ?? nullTranslator).load('jupyterlab_jobs');
}

function createContext(
  { commands }: JupyterFrontEnd,
  model: IJobsModel,
  translator: ITranslator | null
): IJobsContext {
  return { commands, model, trans: loadBundle(translator) };
}

const modelPlugin: JupyterFrontEndPlugin<IJobsModel> = {
  id: 'jupyterlab-jobs:model',
  description:
    'Provides the live list of jobs and the commands that act on one.',
  autoStart: true,
  provides: IJobsModel,
  optional: [ITranslator],
  activate: (app, translator: ITranslator | null) => {
    const client = new JobsClient(app.serviceManager.serverSettings);
    const model = new JobsModel(client);
    addJobCommands(app.commands, model, loadBundle(translator));
    return model;
  }
};

const panelPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:panel',
  description: 'Adds the side panel that lists jobs and shows their logs.',
  autoStart: true,
  requires: [IJobsModel],
  optional: [ITranslator, IThemeManager, ILayoutRestorer, ICommandPalette],
  activate: (
    app,
    model: IJobsModel,
    translator: ITranslator | null,
    themes: IThemeManager | null,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null
  ) => {
    const context = createContext(app, model, translator);
    const { trans } = context;
    const panel = new JobsPanel(context, themes, translator ?? nullTranslator);
    app.shell.add(panel, 'left', { rank: 250, type: 'Jobs' });
    restorer?.add(panel, panel.id);

    app.commands.addCommand(CommandIDs.showPanel, {
      label: ({ id }) => (id ? trans.__('Show Log') : trans.__('Show Jobs')),
      caption: trans.__('Show in the Jobs panel'),
      icon: ({ id }) => (id ? listIcon : undefined),
      describedBy: describeArgs(trans),
      execute: ({ id }) => {
        if (isJobId(id)) {
          panel.reveal(id);
        }
        app.shell.activateById(panel.id);
      }
    });
    palette?.addItem({
      command: CommandIDs.showPanel,
      category: trans.__('Jobs')
    });
  }
};

const pagePlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:page',
  description: "Opens a job's log in the main area.",
  autoStart: true,
  requires: [IJobsModel],
  optional: [ITranslator, IThemeManager, ILayoutRestorer],
  activate: (
    app,
    model: IJobsModel,
    translator: ITranslator | null,
    themes: IThemeManager | null,
    restorer: ILayoutRestorer | null
  ) => {
    const context = createContext(app, model, translator);
    const { trans } = context;
    const pages = new WidgetTracker<JobPage>({ namespace: 'jupyterlab-jobs' });

    app.commands.addCommand(CommandIDs.openLog, {
      label: trans.__('Open Log in a Tab'),
      icon: launchIcon,
      describedBy: describeArgs(trans),
      execute: async ({ id }) => {
        if (!isJobId(id)) {
          return;
        }
        let page = pages.find(({ jobId }) => jobId === id);
        if (!page) {
          page = new JobPage(context, themes, id);
          app.shell.add(page, 'main', { type: 'Job' });
          await pages.add(page);
        }
        app.shell.activateById(page.id);
      }
    });
    void restorer?.restore(pages, {
      command: CommandIDs.openLog,
      args: ({ jobId }) => ({ id: jobId }),
      name: ({ jobId }) => jobId
    });
  }
};

const cardPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:card',
  description: "Renders the live card in the output of a job's cell.",
  autoStart: true,
  requires: [IJobsModel, IRenderMimeRegistry],
  optional: [ITranslator],
  activate: (
    app,
    model: IJobsModel,
    rendermime: IRenderMimeRegistry,
    translator: ITranslator | null
  ) => {
    const context = createContext(app, model, translator);
    rendermime.addFactory({
      safe: true,
      mimeTypes: [JOB_MIME_TYPE],
      // Ahead of the HTML fallback in the same bundle.
      defaultRank: 0,
      createRenderer: () => new RenderedJob(context)
    });
  }
};

export default [modelPlugin, panelPlugin, pagePlugin, cardPlugin];
