import type { IJupyterLabPageFixture } from '@jupyterlab/galata';
import type { Locator } from '@playwright/test';
import { text } from 'node:stream/consumers';

/** A job's buttons and log, wherever they are shown. */
export class JobView {
  constructor(
    protected readonly page: IJupyterLabPageFixture,
    readonly node: Locator
  ) {}

  get summary(): Locator {
    return this.node.locator('.jp-Jobs-summary');
  }

  get log(): Locator {
    return this.node.locator('.xterm-rows');
  }

  /** The log's rows on the screen, but for empty ones and the runner's grey ones. */
  async logRows(): Promise<string[]> {
    const rows = await this.log
      .locator('> div:not(:has(.xterm-fg-8))')
      .allTextContents();
    return rows.map(row => row.replace(/\s/g, ' ').trimEnd()).filter(Boolean);
  }

  button(name: string): Locator {
    return this.node.getByRole('button', { name, exact: true }).last();
  }

  /** Press a button, and the one of the same name in the dialog that follows. */
  async confirm(name: string): Promise<void> {
    await this.button(name).click();
    await this.page.locator('.jp-Dialog').getByRole('button', { name }).click();
  }

  async download(form: 'Plain' | 'Raw'): Promise<string> {
    const started = this.page.waitForEvent('download');
    await this.button('Download').click();
    await this.page.getByRole('menuitem', { name: form }).click();
    return text(await (await started).createReadStream());
  }
}

export class JobsPanel extends JobView {
  constructor(page: IJupyterLabPageFixture) {
    super(page, page.locator('#jp-Jobs-panel'));
  }

  get rows(): Locator {
    return this.node.getByRole('option');
  }

  get selectedRow(): Locator {
    return this.node.getByRole('option', { selected: true });
  }

  /** The job that is open in the main area. */
  get tab(): JobView {
    const node = this.page.locator('.jp-MainAreaWidget > .jp-Jobs-details');
    return new JobView(this.page, node);
  }

  async open(): Promise<void> {
    await this.page.sidebar.openTab('jp-Jobs-panel');
  }

  row(name: string): Locator {
    return this.rows.filter({ hasText: name });
  }
}
