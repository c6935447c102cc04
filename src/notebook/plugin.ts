/** The plugins for notebooks: the card, the commands and the highlighting. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import {
  EditorExtensionRegistry,
  IEditorExtensionRegistry
} from '@jupyterlab/codemirror';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';

import { addToPalette } from '../commands/helpers';
import { IJobsContext } from '../context';
import { CommandIDs } from '../tokens';
import { JOB_MIME_TYPE, RenderedJob } from './card';
import { magicHighlighting } from './highlighting';
import { loadOnDemand } from './kernel';
import { addNavigationCommands } from './navigation';
import { addRunCellCommand } from './runcell';

export const cardPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:card',
  description: "Renders the live card in the output of a job's cell.",
  autoStart: true,
  requires: [IJobsContext, IRenderMimeRegistry],
  activate: (_, context: IJobsContext, rendermime: IRenderMimeRegistry) => {
    rendermime.addFactory({
      safe: true,
      mimeTypes: [JOB_MIME_TYPE],
      // Ahead of the HTML fallback in the same bundle.
      defaultRank: 0,
      createRenderer: () => new RenderedJob(context)
    });
  }
};

export const notebookPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:notebook',
  description: 'Runs a cell as a job, and leads from a job back to its cell.',
  autoStart: true,
  requires: [IJobsContext, INotebookTracker],
  optional: [ICommandPalette],
  activate: (
    app,
    context: IJobsContext,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null
  ) => {
    addRunCellCommand(app.shell, context, notebooks);
    addNavigationCommands(app, context, notebooks);
    loadOnDemand(notebooks, context.trans);
    addToPalette(context, palette, [
      CommandIDs.runCell,
      CommandIDs.goToCell,
      CommandIDs.loadResults
    ]);
  }
};

export const highlightingPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:highlighting',
  description:
    "Keeps the magic's line from spoiling the colours of the code below.",
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate: (_, extensions: IEditorExtensionRegistry) => {
    extensions.addExtension({
      name: 'jupyterlab-jobs:highlighting',
      factory: ({ inline }) =>
        inline
          ? EditorExtensionRegistry.createImmutableExtension(
              magicHighlighting()
            )
          : null
    });
  }
};
