/** The count of live jobs in the status bar. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { IStatusBar } from '@jupyterlab/statusbar';
import React from 'react';

import { JobsWidget, useJobsContext, useModel } from './components/context';
import { IJobsContext } from './context';
import { CommandIDs } from './tokens';
import { jobsIcon } from './utils/icons';
import { isTopLevel } from './utils/job';

export const statusPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyterlab-jobs:status',
  description: 'Counts the live jobs in the status bar.',
  autoStart: true,
  requires: [IJobsContext],
  optional: [IStatusBar],
  activate: (_, context: IJobsContext, statusBar: IStatusBar | null) => {
    const { model, settings } = context;
    const isActive = () =>
      settings.values.showStatus &&
      model.connectionStatus === 'connected' &&
      model.live.length > 0;
    const item = new JobsWidget(context, <Count />);
    const update = () => item.setHidden(!isActive());
    statusBar?.registerStatusItem(statusPlugin.id, {
      item,
      align: 'left',
      rank: 2,
      isActive
    });
    model.changed.connect(update);
    settings.changed.connect(update);
  }
};

function Count() {
  const { commands, trans } = useJobsContext();
  const live = useModel(model => model.live).filter(isTopLevel);
  const queued = live.filter(job => job.status === 'queued').length;
  const running = live.length - queued;
  const text = [
    running > 0 && trans.__('%1 running', running),
    queued > 0 && trans.__('%1 queued', queued)
  ]
    .filter(Boolean)
    .join(', ');
  return (
    <button
      className="jp-Jobs-statusItem"
      aria-label={trans.__('Jobs: %1', text)}
      title={trans.__('Show Jobs')}
      onClick={() => void commands.execute(CommandIDs.showPanel)}
    >
      <jobsIcon.react tag="span" aria-hidden="true" />
      {text}
    </button>
  );
}
