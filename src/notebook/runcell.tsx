/**
 * The “Run Cell as Job” command, which adds the magic's line and runs the cell.
 */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { isCodeCellModel } from '@jupyterlab/cells';
import { type INotebookTracker, NotebookActions } from '@jupyterlab/notebook';
import React from 'react';

import { addCommand } from '../commands/helpers';
import { InstanceField, showForm } from '../components/form';
import type { IJobsContext } from '../context';
import { CommandIDs } from '../tokens';
import { jobsIcon } from '../utils/icons';
import { loadExtension } from './kernel';
import { codeOf, instanceOf, lineWith, magicRange } from './magic';

export function addRunCellCommand(
  shell: JupyterFrontEnd.IShell,
  context: IJobsContext,
  notebooks: INotebookTracker
): void {
  const { model, trans } = context;
  const isPythonCell = () => {
    const cell = notebooks.activeCell?.model;
    return (
      shell.currentWidget === notebooks.currentWidget &&
      !!cell &&
      isCodeCellModel(cell) &&
      /python|plain/.test(cell.mimeType)
    );
  };
  let lastInstance = '';

  addCommand(context, CommandIDs.runCell, {
    label: ({ toolbar }) => (toolbar ? '' : trans.__('Run Cell as Job…')),
    caption: trans.__('Run this cell as a job'),
    icon: jobsIcon,
    errorTitle: trans.__('Could not run the cell as a job'),
    isEnabled: isPythonCell,
    isVisible: ({ isPalette }) => Boolean(isPalette) || isPythonCell(),
    run: async () => {
      const [panel, cell] = [notebooks.currentWidget, notebooks.activeCell];
      if (!panel || !cell) {
        return;
      }
      const text = cell.model.sharedModel;
      if (!codeOf(text.source).trim()) {
        throw new Error(
          trans.__('The cell is empty. Write the code to run in it first.')
        );
      }
      const { instances } = await model.client.listing('instances');
      await showForm(context, {
        title: trans.__('Run the cell as a job'),
        acceptLabel: trans.__('Run'),
        initial: {
          instance: magicRange(text.source)
            ? instanceOf(text.source)
            : lastInstance
        },
        fields: ({ instance }, change) => (
          <>
            <InstanceField
              instances={instances}
              emptyLabel={trans.__('Default')}
              value={instance}
              onChange={chosen => change({ instance: chosen })}
            />
            <pre className="jp-Jobs-code">
              {lineWith(text.source, instance)}
            </pre>
          </>
        ),
        submit: async ({ instance }) => {
          lastInstance = instance;
          const [range, line] = [
            magicRange(text.source),
            lineWith(text.source, instance)
          ];
          // Do not wait for a busy kernel. `loadOnDemand` covers that case.
          const isIdle =
            panel.sessionContext.session?.kernel?.status === 'idle';
          if (isIdle) {
            await loadExtension(panel, trans);
          }
          text.updateSource(
            range?.from ?? 0,
            range?.to ?? 0,
            range ? line : `${line}\n`
          );
          void NotebookActions.runCells(
            panel.content,
            [cell],
            panel.sessionContext
          );
        }
      });
    }
  });
  const notify = () =>
    context.commands.notifyCommandChanged(CommandIDs.runCell);
  notebooks.activeCellChanged.connect(notify);
  shell.currentChanged?.connect(notify);
}
