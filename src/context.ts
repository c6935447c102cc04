/** The context that the plugins share. */

import type { TranslationBundle } from '@jupyterlab/translation';
import type { CommandRegistry } from '@lumino/commands';
import { Token } from '@lumino/coreutils';

import type { Settings } from './settings';
import type { IJobsModel } from './tokens';

export const IJobsContext = new Token<IJobsContext>(
  'jupyterlab-jobs:IJobsContext',
  'What the plugins of jupyterlab-jobs share. Not for other extensions.'
);

/** What every plugin, widget and component needs. */
export interface IJobsContext {
  readonly commands: CommandRegistry;
  readonly model: IJobsModel;
  readonly settings: Settings;
  readonly trans: TranslationBundle;
  /**
   * The jobs that a command acts on if it is given no `id`. The panel and each
   * page replace this function when they get the focus.
   */
  currentIds: () => readonly string[];
}
