import {
  ILayoutRestorer,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ITranslator, nullTranslator } from '@jupyterlab/translation';
import { notebookIcon, refreshIcon } from '@jupyterlab/ui-components';

import { addCommand, addToPalette } from '../commands/registering';
import { focusWhenDrawn } from '../components/focus';
import { IJobsContext } from '../context';
import { isJobId } from '../job';
import { absolutePath } from '../paths';
import { CommandIDs } from '../tokens';
import type { JobListing } from './listing';
import { JobsPanel } from './panel';

export const panelPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:panel',
  description: 'Adds the side panel that lists jobs, schedules and instances.',
  autoStart: true,
  requires: [IJobsContext],
  optional: [ITranslator, INotebookTracker, ILayoutRestorer, ICommandPalette],
  activate: (
    app,
    context: IJobsContext,
    translator: ITranslator | null,
    notebooks: INotebookTracker | null,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null
  ) => {
    const { trans } = context;
    addCommand(context, CommandIDs.refreshInstances, {
      label: trans.__('Refresh Instances'),
      caption: trans.__('Ask the backends what is free'),
      icon: refreshIcon,
      run: () => panel.refreshInstances()
    });
    const panel = new JobsPanel(context, translator ?? nullTranslator);
    app.shell.add(panel, 'left', { rank: 250, type: 'Jobs' });
    restorer?.add(panel, panel.id);

    const show = () => {
      // In Jupyter Notebook, activating an open panel would close it.
      if (panel.isVisible) {
        panel.activate();
      } else {
        app.shell.activateById(panel.id);
      }
    };
    const labels = {
      jobs: trans.__('Show Jobs'),
      schedules: trans.__('Show Schedules'),
      instances: trans.__('Show Instances')
    };
    const sectionOf = (name: unknown) =>
      name === 'schedules' || name === 'instances' ? name : 'jobs';
    addCommand(context, CommandIDs.showPanel, {
      label: ({ section }) => labels[sectionOf(section)],
      args: {
        id: ['string', trans.__('The id of a job to select')],
        section: ['string', Object.keys(labels).join(', ')]
      },
      run: ({ id, section }) => {
        if (isJobId(id)) {
          panel.selection.select(id);
          panel.expand('details');
        }
        panel.expand(sectionOf(section));
        show();
      }
    });
    addCommand(context, CommandIDs.search, {
      label: trans.__('Search Jobs'),
      run: () => {
        panel.expand('jobs');
        show();
        return focusWhenDrawn(panel, '.jp-Jobs-filters input');
      }
    });
    if (notebooks) {
      addNotebookFilter(context, panel.listing, notebooks);
    }

    addToPalette(context, palette, [
      ...Object.keys(labels).map(section => ({
        command: CommandIDs.showPanel,
        args: { section }
      })),
      CommandIDs.refreshInstances,
      CommandIDs.search,
      CommandIDs.toggleThisNotebook
    ]);
  }
};

/** While it is on, the filter follows the notebook that the user is in. */
function addNotebookFilter(
  context: IJobsContext,
  listing: JobListing,
  notebooks: INotebookTracker
): void {
  const { commands, trans } = context;
  const current = () => {
    const path = notebooks.currentWidget?.context.localPath;
    return path && absolutePath(path);
  };
  const notify = () =>
    commands.notifyCommandChanged(CommandIDs.toggleThisNotebook);
  addCommand(context, CommandIDs.toggleThisNotebook, {
    label: trans.__('Show Only Jobs of This Notebook'),
    icon: ({ isPalette }) => (isPalette ? undefined : notebookIcon),
    isEnabled: () => Boolean(listing.filter.notebook ?? current()),
    isToggled: () => Boolean(listing.filter.notebook),
    run: () =>
      listing.setFilter({
        notebook: listing.filter.notebook ? undefined : current()
      })
  });
  listing.changed.connect(notify);
  notebooks.currentChanged.connect(() => {
    if (listing.filter.notebook) {
      listing.setFilter({ notebook: current() });
    }
    notify();
  });
}
