import { expect, type IJupyterLabPageFixture } from '@jupyterlab/galata';
import type { Locator } from '@playwright/test';

import { execute } from './panel';
import type { Server } from './server';

type Cells = (string | { source: string; outputs: object[] })[];

export class Notebook {
  constructor(
    private readonly _page: IJupyterLabPageFixture,
    private readonly _server: Server
  ) {}

  async open(name: string, cells: Cells): Promise<void> {
    this.write(name, cells);
    await execute(this._page, 'docmanager:open', { path: name });
    await this._waitUntilIdle();
  }

  /** Write a notebook, which nobody has signed. */
  write(name: string, cells: Cells): void {
    const notebook = {
      nbformat: 4,
      nbformat_minor: 5,
      metadata: { kernelspec: { name: 'python3', display_name: 'Python 3' } },
      cells: cells.map((cell, index) => ({
        id: `cell-${index}`,
        cell_type: 'code',
        execution_count: null,
        metadata: {},
        ...(typeof cell === 'string' ? { source: cell, outputs: [] } : cell)
      }))
    };
    this._server.write(name, JSON.stringify(notebook));
  }

  /** Run a cell to its end. */
  async run(index: number): Promise<void> {
    await this.start(index);
    await this.waitFor(index);
  }

  async start(index: number): Promise<void> {
    await this._page.notebook.runCell(index, { inplace: true, wait: false });
  }

  async waitFor(index: number): Promise<void> {
    const prompt = this.cell(index).locator('.jp-InputPrompt');
    await expect(prompt).toHaveText(/\d/, { timeout: 60_000 });
  }

  async restartKernel(): Promise<void> {
    await this._page.menu.clickMenuItem('Kernel>Restart Kernel…');
    await this._page.locator('.jp-Dialog .jp-mod-accept').click();
    await this._waitUntilIdle();
  }

  output(index: number): Locator {
    return this.cell(index).locator('.jp-Cell-outputArea');
  }

  card(index: number): Locator {
    return this.output(index).locator('.jp-Jobs-card');
  }

  editor(index: number): Locator {
    return this.cell(index).locator('.cm-content');
  }

  cell(index: number): Locator {
    return this._page.locator(`.jp-Cell[data-windowed-list-index="${index}"]`);
  }

  private async _waitUntilIdle(): Promise<void> {
    await expect(this._page.locator('#jp-main-statusbar')).toContainText(
      'Idle'
    );
  }
}
