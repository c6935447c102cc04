import React from 'react';

import { useJobsContext, useModel } from './context';

/** Says so while the connection is lost, and why if that is known. */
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
      {problem && <p className="jp-Jobs-problem">{problem}</p>}
    </div>
  );
}
