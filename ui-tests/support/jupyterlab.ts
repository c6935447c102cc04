/**
 * Drives JupyterLab itself.
 *
 * Galata has such helpers, but they sleep for fixed times and give up after
 * limits that cannot be configured, which fails tests on a busy machine.
 */
import type { CommandRegistry } from '@lumino/commands';
import { expect, type Locator, type Page } from '@playwright/test';

import type { Server } from './server';

declare global {
  interface Window {
    /** Set by the server's option `expose_app_in_browser`. */
    jupyterapp: {
      commands: CommandRegistry;
      restored: Promise<void>;
      started: Promise<void>;
    };
  }
}

/** The application in one browser tab. */
export class JupyterLab {
  constructor(
    private readonly _page: Page,
    private readonly _server: Server
  ) {}

  /** Load it, and sign in unless a link is given. */
  async open(link?: string): Promise<void> {
    const { token, url } = this._server;
    await this._page.goto(link ?? `${url}/lab?token=${token}`);
    await this._waitUntilRestored();
  }

  async reload(): Promise<void> {
    await this._page.reload();
    await this._waitUntilRestored();
  }

  /** Click a tab of the main area or of a sidebar, which must not be current. */
  async clickTab(name: string): Promise<void> {
    const tab = this._page.getByRole('tab', { name, exact: true });
    await tab.click();
    await expect(tab).toHaveAttribute('aria-selected', 'true');
  }

  async setTheme(theme: 'JupyterLab Light' | 'JupyterLab Dark'): Promise<void> {
    await execute(this._page, 'apputils:change-theme', { theme });
    await expect(this._page.locator('body')).toHaveAttribute(
      'data-jp-theme-name',
      theme
    );
    await this._waitForSplashScreen();
  }

  private async _waitUntilRestored(): Promise<void> {
    await this._page.waitForFunction(() => 'jupyterapp' in window, null, {
      polling: 100
    });
    await this._page.evaluate(async () => {
      await window.jupyterapp.started;
      await window.jupyterapp.restored;
      // An empty main area gets a launcher only after that. It takes the focus
      // a frame later, which would close a menu or the palette.
      while (!document.querySelector('#jp-main-dock-panel [role=tab]')) {
        await new Promise(requestAnimationFrame);
      }
      await new Promise(requestAnimationFrame);
    });
    await this._waitForSplashScreen();
  }

  private async _waitForSplashScreen(): Promise<void> {
    await expect(this._page.locator('#jupyterlab-splash')).toHaveCount(0);
  }
}

/** The dialog that is open. */
export class Dialog {
  readonly node: Locator;

  constructor(page: Page) {
    this.node = page.locator('.jp-Dialog');
  }

  field(label: string): Locator {
    return this.node.getByLabel(new RegExp(`^${label}`));
  }

  async press(name: string): Promise<void> {
    await this.node.getByRole('button', { name, exact: true }).click();
  }
}

/** Run a command, and wait until it has finished. */
export async function execute(
  page: Page,
  command: string,
  args: Record<string, string | undefined> = {}
): Promise<void> {
  await page.evaluate(
    async ([command, args]) => {
      await window.jupyterapp.commands.execute(command, args);
    },
    [command, args] as const
  );
}

/** Run a command from the command palette, by keyboard. */
export async function fromPalette(page: Page, label: string): Promise<void> {
  await page.keyboard.press('ControlOrMeta+Shift+C');
  const palette = page.locator('#modal-command-palette');
  await palette.locator('input').fill(label);
  await palette.locator('.lm-mod-active', { hasText: label }).waitFor();
  await page.keyboard.press('Enter');
}
