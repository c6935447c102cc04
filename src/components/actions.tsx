import {
  CommandToolbarButtonComponent,
  downloadIcon,
  MenuSvg,
  ToolbarButtonComponent
} from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import type { Menu } from '@lumino/widgets';
import React from 'react';

import { isLive } from '../job';
import { CommandIDs, type IJob } from '../tokens';
import { useJobsContext, useModel } from './context';

const DOWNLOAD_ITEMS: Menu.IItemOptions[] = [
  { command: CommandIDs.downloadLog, args: { plain: true } },
  { command: CommandIDs.downloadLog, args: { plain: false } }
];

const ALL_ITEMS: Menu.IItemOptions[] = [
  { command: CommandIDs.openLog },
  ...DOWNLOAD_ITEMS,
  { type: 'separator' },
  { command: CommandIDs.restart },
  { command: CommandIDs.kill },
  { command: CommandIDs.remove }
];

/** Open a menu of actions on a job: all of them, unless told which. */
export function openJobMenu(
  commands: CommandRegistry,
  id: string,
  at: { x: number; y: number },
  items = ALL_ITEMS
): void {
  const menu = new MenuSvg({ commands });
  for (const item of items) {
    menu.addItem({ ...item, args: { ...item.args, id } });
  }
  menu.open(at.x, at.y);
}

/** The buttons that act on a job, then one for `viewCommand` if it is given. */
export function JobActions(props: {
  job: IJob;
  viewCommand?: string;
}): React.JSX.Element {
  const { commands, trans } = useJobsContext();
  const { job, viewCommand } = props;
  const args = { id: job.id };
  const canDownload = useModel(() =>
    commands.isEnabled(CommandIDs.downloadLog, args)
  );
  const button = (command: string) => (
    <CommandToolbarButtonComponent
      commands={commands}
      id={command}
      args={args}
    />
  );
  const downloadAnchor = React.useRef<HTMLSpanElement>(null);
  const chooseDownload = () => {
    const box = downloadAnchor.current?.getBoundingClientRect();
    if (box) {
      const at = { x: box.left, y: box.bottom };
      openJobMenu(commands, job.id, at, DOWNLOAD_ITEMS);
    }
  };
  return (
    <div
      className="jp-Jobs-actions"
      role="group"
      aria-label={trans.__('Actions on %1', job.name)}
    >
      {button(CommandIDs.restart)}
      {button(isLive(job) ? CommandIDs.kill : CommandIDs.remove)}
      <span ref={downloadAnchor}>
        <ToolbarButtonComponent
          icon={downloadIcon}
          label={trans.__('Download')}
          tooltip={trans.__('Download the log')}
          enabled={canDownload}
          aria-haspopup="menu"
          onClick={chooseDownload}
        />
      </span>
      {viewCommand && commands.hasCommand(viewCommand) && button(viewCommand)}
    </div>
  );
}
