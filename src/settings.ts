/** The user's settings, as defined in schema/core.json. */

import type { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Signal } from '@lumino/signaling';

/** Used until the stored settings have loaded. They match the schema. */
const DEFAULTS = {
  notifyAfterSeconds: 60,
  notifyDetached: true,
  notifyLong: true,
  notifyStalled: true,
  showStatus: true,
  systemLines: true,
  timestamps: false,
  wrap: true
};

export type SettingValues = typeof DEFAULTS;

/** The current values of the settings, which can be read without waiting. */
export class Settings {
  readonly changed = new Signal<this, void>(this);

  constructor(loading: Promise<ISettingRegistry.ISettings> | undefined) {
    loading?.then(stored => {
      const apply = () => this._apply(stored.composite);
      this._stored = stored;
      stored.changed.connect(apply);
      apply();
    }, console.warn);
  }

  get values(): Readonly<SettingValues> {
    return this._values;
  }

  async toggle(key: 'systemLines' | 'timestamps' | 'wrap'): Promise<void> {
    this._apply({ [key]: !this._values[key] });
    await this._stored?.set(key, this._values[key]);
  }

  private _apply(values: object): void {
    this._values = { ...this._values, ...values };
    this.changed.emit();
  }

  private _stored: ISettingRegistry.ISettings | null = null;
  private _values = DEFAULTS;
}
