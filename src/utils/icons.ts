/** The extension's icons. */

import { LabIcon } from '@jupyterlab/ui-components';

import type { Status } from '../api';

function strokedIcon(name: string, shapes: string): LabIcon {
  return new LabIcon({
    name: `jupyterlab-jobs:${name}`,
    svgstr:
      '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
      '<g fill="none" stroke="currentColor" stroke-width="2" ' +
      `stroke-linecap="round" stroke-linejoin="round">${shapes}</g></svg>`
  });
}

export const jobsIcon = new LabIcon({
  name: 'jupyterlab-jobs:jobs',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" ' +
    'd="M7 1h10v2H7zM4.5 4.5h15v2h-15zM4 8h16a2 2 0 0 1 2 2v11a2 2 0 0 1-2 2H4' +
    'a2 2 0 0 1-2-2V10a2 2 0 0 1 2-2zM9.5 11.5v8l6.5-4z"/></svg>'
});

const RING = '<circle cx="12" cy="12" r="9"/>';

const busyIcon = strokedIcon(
  'busy',
  '<circle cx="12" cy="12" r="9" opacity=".3"/><path d="M12 3a9 9 0 0 1 9 9"/>' +
    '<circle cx="12" cy="12" r="3" fill="currentColor"/>'
);

export const warningIcon = strokedIcon(
  'warning',
  '<path d="M12 3.5 2.5 20h19zM12 10v4m0 3v.01"/>'
);

/** An icon for each status. They differ in shape, and not only in colour. */
export const statusIcons: Record<Status, LabIcon> = {
  queued: strokedIcon('queued', `${RING}<path d="M12 7v5l3 2"/>`),
  starting: busyIcon,
  running: busyIcon,
  stopping: busyIcon,
  completed: strokedIcon('completed', `${RING}<path d="m8 12 3 3 5-6"/>`),
  failed: strokedIcon('failed', `${RING}<path d="m9 9 6 6m0-6-6 6"/>`),
  stopped: strokedIcon(
    'stopped',
    `${RING}<path d="M10 10h4v4h-4z" fill="currentColor"/>`
  )
};
