import type { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Signal } from '@lumino/signaling';

/** These hold only until the settings are loaded; see schema/core.json. */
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

export class Settings {
  readonly changed = new Signal<this, void>(this);

  constructor(loading: Promise<ISettingRegistry.ISettings> | undefined) {
    loading?.then(stored => {
      const take = () => this._take(stored.composite);
      this._stored = stored;
      stored.changed.connect(take);
      take();
    }, console.warn);
  }

  get values(): Readonly<SettingValues> {
    return this._values;
  }

  async toggle(key: 'systemLines' | 'timestamps' | 'wrap'): Promise<void> {
    this._take({ [key]: !this._values[key] });
    await this._stored?.set(key, this._values[key]);
  }

  private _take(values: object): void {
    this._values = { ...this._values, ...values };
    this.changed.emit();
  }

  private _stored: ISettingRegistry.ISettings | null = null;
  private _values = DEFAULTS;
}
