/** The commands that go to a job's cell, and load its results there. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { Cell } from '@jupyterlab/cells';
import {
  type INotebookTracker,
  NotebookActions,
  NotebookPanel
} from '@jupyterlab/notebook';
import { codeIcon, variableIcon } from '@jupyterlab/ui-components';

import type { IJob } from '../api';
import {
  addJobCommand,
  confirm,
  jobsOf,
  shortOrLongLabel
} from '../commands/helpers';
import type { IJobsContext } from '../context';
import { CommandIDs } from '../tokens';
import { canLoadResults } from '../utils/job';
import { browserPath } from '../utils/paths';
import { codeOf, magicRange } from './magic';

export function addNavigationCommands(
  app: JupyterFrontEnd,
  context: IJobsContext,
  notebooks: INotebookTracker
): void {
  const { commands, model, trans } = context;

  /**
   * Open the job's notebook and find its cell. Open notebooks are searched too,
   * since the notebook may have been renamed and its name reused.
   */
  const findCell = async (job: IJob) => {
    const { cell } = await model.client.part(job.id, 'spec');
    const path = browserPath(job.notebook);
    const cellIn = (panel: NotebookPanel) => {
      const cells = panel.content.widgets;
      const hasCode = ({ model: { sharedModel } }: Cell) =>
        magicRange(sharedModel.source) &&
        codeOf(sharedModel.source).trim() === cell?.source.trim();
      return (
        cells.find(each => each.model.id === cell?.cell_id) ??
        cells.find(hasCode)
      );
    };
    const exists =
      path !== null &&
      (await app.serviceManager.contents.get(path, { content: false }).then(
        () => true,
        () => false
      ));
    const named = notebooks.find(each => each.context.localPath === path);
    const hasIt = ({ content }: NotebookPanel) =>
      content.widgets.some(each => each.model.id === cell?.cell_id);
    const open =
      named && cellIn(named)
        ? named
        : (notebooks.find(each => (exists ? hasIt(each) : !!cellIn(each))) ??
          named);
    if (!open && !exists) {
      throw new Error(
        trans.__(
          'Its notebook, %1, is not in the file browser. In any notebook, “%2” loads its results.',
          job.notebook ?? job.folder,
          `%job pull ${job.id}`
        )
      );
    }
    const panel: unknown =
      open ??
      (await commands.execute('docmanager:open', {
        path,
        factory: 'Notebook'
      }));
    // Jupyter Notebook opens it in another browser tab, which we cannot control.
    if (!(panel instanceof NotebookPanel) || panel.isDisposed) {
      return null;
    }
    app.shell.activateById(panel.id);
    await panel.context.ready;
    return { panel, cell: cellIn(panel) };
  };
  const isCell = (job: IJob) => job.kind === 'cell';

  addJobCommand(context, CommandIDs.goToCell, {
    label: shortOrLongLabel(
      trans.__('Go to Cell'),
      trans.__('Go to Cell of Job')
    ),
    icon: codeIcon,
    errorTitle: trans.__('Could not go to the cell'),
    isVisibleFor: isCell,
    run: async job => {
      const found = await findCell(job);
      if (found && !found.cell) {
        throw new Error(
          trans.__(
            'The notebook no longer has it. Its source is on the job’s page, under Setup.'
          )
        );
      }
      if (found?.cell) {
        await reveal(found.panel, found.cell);
      }
    }
  });

  addJobCommand(context, CommandIDs.loadResults, {
    label: shortOrLongLabel(
      trans.__('Load Results'),
      trans.__('Load Results of Job')
    ),
    caption: args =>
      jobsOf(context, args)[0]?.trials
        ? trans.__('Bring its trials into its notebook, as one variable')
        : trans.__('Bring its variables and files into its notebook'),
    icon: variableIcon,
    errorTitle: trans.__('Could not load the results'),
    isVisibleFor: isCell,
    isEnabledFor: canLoadResults,
    run: async job => {
      const found = await findCell(job);
      if (!found) {
        throw new Error(
          trans.__(
            'Its notebook opens in another tab. Load the results from there.'
          )
        );
      }
      const { panel, cell } = found;
      const source = `%job pull ${job.id}`;
      const cells = () => panel.content.widgets;
      const findPullCell = () =>
        cells().find(each => each.model.sharedModel.source === source);
      if (!findPullCell()) {
        const question = {
          title: trans.__('Load the results here?'),
          body: trans.__(
            '%1 does not have the cell of “%2”.',
            panel.title.label,
            job.name
          ),
          acceptLabel: trans.__('Load')
        };
        if (!cell && !(await confirm(question))) {
          return;
        }
        const index = cell ? cells().indexOf(cell) + 1 : cells().length;
        panel.model?.sharedModel.insertCell(index, {
          cell_type: 'code',
          source,
          metadata: { trusted: true }
        });
      }
      const target = findPullCell();
      if (target) {
        await reveal(panel, target);
        await panel.sessionContext.ready;
        void NotebookActions.runCells(
          panel.content,
          [target],
          panel.sessionContext
        );
      }
    }
  });
}

async function reveal({ content }: NotebookPanel, cell: Cell): Promise<void> {
  content.deselectAll();
  content.activeCellIndex = content.widgets.indexOf(cell);
  await content.scrollToCell(cell, 'smart');
}
