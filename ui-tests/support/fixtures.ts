/* eslint-disable no-empty-pattern -- Playwright demands one of every fixture */
import { expect, test as galataTest } from '@jupyterlab/galata';

import { type IHost, withHost } from './host';
import { Notebook } from './notebook';
import { Dialog, JobPage, JobsPanel } from './panel';
import { Server } from './server';

export { expect };

/** Each test gets its own server, and a page that is signed in to it. */
export const test = galataTest.extend<{
  server: Server;
  dialog: Dialog;
  host: IHost;
  slurm: IHost;
  jobPage: JobPage;
  panel: JobsPanel;
  notebook: Notebook;
}>({
  server: async ({}, use, testInfo) => {
    const server = await Server.create(testInfo.outputPath('jupyter.log'));
    try {
      await server.start();
      await use(server);
    } finally {
      await server.dispose();
    }
  },
  baseURL: ({ server }, use) => use(server.url),
  page: async ({ page, server }, use) => {
    const errors: Error[] = [];
    page.on('pageerror', error => errors.push(error));
    await page.goto(`${server.url}/lab?token=${server.token}`);
    await use(page);
    const ours = errors.filter(({ stack }) =>
      stack?.includes('/jupyterlab-jobs/')
    );
    expect(ours).toEqual([]);
  },
  // Galata would wait for a launcher, which a restored workspace may hide.
  waitForApplication: ({}, use) =>
    use(async page => {
      await page.evaluate(() => window.jupyterapp.restored);
      await page.locator('#jupyterlab-splash').waitFor({ state: 'detached' });
    }),
  host: ({}, use) => withHost('host', use),
  slurm: ({}, use) => withHost('slurm', use),
  dialog: ({ page }, use) => use(new Dialog(page)),
  jobPage: ({ page }, use) => use(new JobPage(page)),
  panel: ({ page }, use) => use(new JobsPanel(page)),
  notebook: ({ page, server }, use) => use(new Notebook(page, server)),

  // Galata's mocks and cleaning are for a shared server with no token.
  autoGoto: false,
  kernels: null,
  mockConfig: false,
  mockSettings: false,
  mockState: false,
  mockUser: false,
  sessions: null,
  terminals: null,
  tmpPath: ''
});
