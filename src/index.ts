import { corePlugin, modelPlugin } from './core';
import { filesPlugin } from './files/plugin';
import {
  cardPlugin,
  highlightingPlugin,
  notebookPlugin
} from './notebook/plugin';
import { notificationsPlugin, statusPlugin } from './notices';
import { pagePlugin } from './page/plugin';
import { panelPlugin } from './panel/plugin';

export type * from './api';
export * from './tokens';

export default [
  modelPlugin,
  corePlugin,
  panelPlugin,
  pagePlugin,
  cardPlugin,
  notebookPlugin,
  highlightingPlugin,
  filesPlugin,
  statusPlugin,
  notificationsPlugin
];
