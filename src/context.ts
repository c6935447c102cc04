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
  /** Gives the jobs for a command without an `id`. A view sets it on focus. */
  currentIds: () => readonly string[];
}
