/** Page objects for the extension's panel, job page and card. */
import type { Locator, Page } from '@playwright/test';
import { text } from 'node:stream/consumers';

import { Dialog, execute } from './jupyterlab';

/** A job's buttons and log, wherever they are shown. */
export class JobView {
  constructor(
    protected readonly page: Page,
    readonly node: Locator
  ) {}

  get summary(): Locator {
    return this.node.locator('.jp-Jobs-summary');
  }

  get log(): Locator {
    return this.node.getByRole('log');
  }

  /** The lines that the log holds, except empty ones and the runner's own. */
  async logRows(): Promise<string[]> {
    const rows = await this.log.locator('> div > div').allTextContents();
    return rows.filter(row => row && !row.startsWith('[jobs]'));
  }

  line(text: string): Locator {
    return this.log.getByText(text, { exact: true });
  }

  button(name: string): Locator {
    return this.node.getByRole('button', { name, exact: true }).last();
  }

  /** Press a button, and the one of the same name in the dialog that follows. */
  async confirm(name: string): Promise<void> {
    await this.button(name).click();
    await new Dialog(this.page).press(name.replace('…', ''));
  }

  async choose(button: string, item: string): Promise<void> {
    await this.button(button).click();
    await this.page.getByRole('menuitem', { name: item, exact: true }).click();
  }

  /** The text that a button downloads, or an item of its menu. */
  async download(button: string, item?: string): Promise<string> {
    const started = this.page.waitForEvent('download');
    await (item ? this.choose(button, item) : this.button(button).click());
    return text(await (await started).createReadStream());
  }

  downloadLog(form: 'Plain' | 'Raw'): Promise<string> {
    return this.download('Download', `Download ${form} Log`);
  }
}

/** The job's page that is in front. */
export class JobPage extends JobView {
  constructor(page: Page) {
    super(page, page.locator('.jp-Jobs-page:visible'));
  }

  get body(): Locator {
    return this.node.getByRole('tabpanel');
  }

  async open(id: string, tab?: string): Promise<void> {
    await execute(this.page, 'jobs:open', { id, tab });
  }

  async show(name: string): Promise<void> {
    await this.node.getByRole('tab', { name }).click();
  }
}

/** The side panel. */
export class JobsPanel extends JobView {
  constructor(page: Page) {
    super(page, page.locator('#jp-Jobs-panel'));
  }

  get rows(): Locator {
    return this.node.getByRole('listbox').getByRole('option');
  }

  get selectedRows(): Locator {
    return this.rows.and(this.node.locator('[aria-selected=true]'));
  }

  async open(section = 'jobs'): Promise<void> {
    await execute(this.page, 'jobs:show-panel', { section });
  }

  row(name: string): Locator {
    return this.rows.filter({ hasText: name });
  }

  entry(name: string): Locator {
    return this.node.getByRole('listitem').filter({ hasText: name });
  }
}
