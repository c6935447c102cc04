/** The alert about a lost connection to the service. */

import { ServerConnection } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import { isNotFound, messageOf } from '../api/client';
import { useJobsContext, useModel } from './context';

/** Shown while disconnected, with the cause if that is known. */
export function ConnectionAlert(): React.JSX.Element | null {
  const { model, trans } = useJobsContext();
  const status = useModel(() => model.connectionStatus);
  const problem = useModel(() => model.problem);
  if (status !== 'disconnected') {
    return null;
  }
  return (
    <div className="jp-Jobs-alert" role="alert">
      <strong>{trans.__('Disconnected from the job service.')}</strong>{' '}
      {trans.__('Running jobs go on. Reconnecting…')}{' '}
      <button className="jp-Jobs-link" onClick={() => model.connect()}>
        {trans.__('Try now')}
      </button>
      {problem !== null && (
        <p className="jp-Jobs-problem">{explain(problem, trans)}</p>
      )}
    </div>
  );
}

function explain(problem: unknown, trans: TranslationBundle): string {
  if (problem instanceof ServerConnection.NetworkError) {
    return trans.__('The Jupyter server does not answer.');
  }
  if (isNotFound(problem)) {
    return trans.__(
      'The server extension is not loaded. If you have just installed jupyterlab-jobs, restart the Jupyter server.'
    );
  }
  return messageOf(problem);
}
