import {
  type INotebookTracker,
  NotebookActions,
  type NotebookPanel
} from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';

import { absolutePath } from '../paths';
import { magicRange } from './magic';

/** Unlike `%load_ext`, it says nothing if the extension is loaded already. */
const LOAD =
  "get_ipython().extension_manager.load_extension('jupyterlab_jobs')";

/** A kernel is told its notebook's path when it starts, and not of a new name. */
function renaming({ context }: NotebookPanel): string {
  const path = absolutePath(context.localPath);
  return path.startsWith('/')
    ? `__import__('os').environ['JPY_SESSION_NAME'] = ${JSON.stringify(path)}`
    : '';
}

export async function loadExtension(
  panel: NotebookPanel,
  trans: TranslationBundle
): Promise<void> {
  const request = {
    code: `${LOAD}\n${renaming(panel)}`,
    silent: true,
    store_history: false,
    stop_on_error: false
  };
  const kernel = panel.sessionContext.session?.kernel;
  const reply = await kernel?.requestExecute(request).done;
  if (reply?.content.status === 'error') {
    throw new Error(
      trans.__(
        'The kernel could not load jupyterlab-jobs (%1). To install it there, run: %2',
        reply.content.evalue,
        '%pip install jupyterlab-jobs'
      )
    );
  }
}

/** So that a line which a button wrote still works after the kernel restarts. */
export function loadOnDemand(
  notebooks: INotebookTracker,
  trans: TranslationBundle
): void {
  NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
    const { source } = cell.model.sharedModel;
    const panel = notebooks.find(({ content }) => content === notebook);
    const needsIt = magicRange(source) ?? /^%jobs?(\s|$)/m.test(source);
    // IPython would answer the cell's own line with “already loaded”.
    if (panel && needsIt && !/^%load_ext\s+jupyterlab_jobs/m.test(source)) {
      // A failure shows in the cell, as a magic that is not found.
      loadExtension(panel, trans).catch(console.warn);
    }
  });
}
