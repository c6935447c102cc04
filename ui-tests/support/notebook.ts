import { expect, type IJupyterLabPageFixture } from '@jupyterlab/galata';
import type { Locator } from '@playwright/test';
import fs from 'node:fs';
import path from 'node:path';

import type { Server } from './server';

export class Notebook {
  constructor(
    private readonly _page: IJupyterLabPageFixture,
    private readonly _server: Server
  ) {}

  /** Write a notebook, which nobody has signed, and open it. */
  async open(
    name: string,
    cells: (string | { source: string; outputs: object[] })[]
  ): Promise<void> {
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
    const file = path.join(this._server.root, name);
    fs.writeFileSync(file, JSON.stringify(notebook));
    await this._page.evaluate(async path => {
      await window.jupyterapp.commands.execute('docmanager:open', { path });
    }, name);
    await this._waitUntilIdle();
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
    const prompt = this._cell(index).locator('.jp-InputPrompt');
    await expect(prompt).toHaveText(/\d/, { timeout: 60_000 });
  }

  async restartKernel(): Promise<void> {
    await this._page.menu.clickMenuItem('Kernel>Restart Kernel…');
    await this._page.locator('.jp-Dialog .jp-mod-accept').click();
    await this._waitUntilIdle();
  }

  output(index: number): Locator {
    return this._cell(index).locator('.jp-Cell-outputArea');
  }

  card(index: number): Locator {
    return this.output(index).locator('.jp-Jobs-card');
  }

  private _cell(index: number): Locator {
    return this._page.locator(`.jp-Cell[data-windowed-list-index="${index}"]`);
  }

  private async _waitUntilIdle(): Promise<void> {
    await expect(this._page.locator('#jp-main-statusbar')).toContainText(
      'Idle'
    );
  }
}
