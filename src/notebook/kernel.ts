/** Loads the magics into a notebook's kernel. */

import {
  type INotebookTracker,
  NotebookActions,
  type NotebookPanel
} from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';

import { absolutePath } from '../utils/paths';
import { magicRange } from './magic';

/**
 * Unlike `%load_ext`, this prints nothing if the extension is already loaded.
 */
const LOAD =
  "get_ipython().extension_manager.load_extension('jupyterlab_jobs')";

/**
 * Code that tells the kernel its notebook's path. Jupyter sets that only when
 * the kernel starts, so it is stale after a rename.
 */
function sessionNameCode({ context }: NotebookPanel): string {
  const path = absolutePath(context.localPath);
  return path.startsWith('/')
    ? `__import__('os').environ['JPY_SESSION_NAME'] = ${JSON.stringify(path)}`
    : '';
}

/**
 * Load the magics, and throw an error that says how to install them if that
 * fails.
 */
export async function loadExtension(
  panel: NotebookPanel,
  trans: TranslationBundle
): Promise<void> {
  const request = {
    code: `${LOAD}\n${sessionNameCode(panel)}`,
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

/**
 * Load the magics before any cell that uses them runs, so that cells written by
 * our buttons still work after a kernel restart.
 */
export function loadOnDemand(
  notebooks: INotebookTracker,
  trans: TranslationBundle
): void {
  NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
    const { source } = cell.model.sharedModel;
    const panel = notebooks.find(({ content }) => content === notebook);
    const needsIt = magicRange(source) ?? /^%jobs?(\s|$)/m.test(source);
    // Skip a cell that loads them itself, or it would print “already loaded”.
    if (panel && needsIt && !/^%load_ext\s+jupyterlab_jobs/m.test(source)) {
      // A failure shows in the cell, as a magic that is not found.
      loadExtension(panel, trans).catch(console.warn);
    }
  });
}
