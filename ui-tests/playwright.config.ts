import { defineConfig } from '@playwright/test';
import { existsSync } from 'node:fs';
import path from 'node:path';

import type { IWorkerOptions } from './support/fixtures';

/** How long a test waits for any one condition. Lower it to fail sooner. */
const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 60_000);

/** The headless shell comes first, since it takes much less CPU time. */
const CHROMIUM_NAMES = [
  'chromium-headless-shell',
  'chromium',
  'chromium-browser',
  'google-chrome'
];

function findChromium(): string | undefined {
  const folders = (process.env.PATH ?? '').split(path.delimiter);
  return CHROMIUM_NAMES.flatMap(name =>
    folders.map(folder => path.join(folder, name))
  ).find(existsSync);
}

const chromium = process.env.CHROMIUM || findChromium();
if (!chromium) {
  const remedy =
    'Install Chromium (apt-get install chromium-headless-shell), or set CHROMIUM to its path.';
  if (process.env.NO_SKIPS) {
    throw new Error(remedy);
  }
  console.warn(`SKIPPED the tests that need a browser. ${remedy}`);
}
const needsBrowser = { testIgnore: chromium ? [] : '**' };

export default defineConfig<object, IWorkerOptions>({
  workers: 2,
  fullyParallel: true,
  reporter: 'list',
  timeout: 5 * PATIENCE_MS,
  expect: { timeout: PATIENCE_MS },
  projects: [
    { name: 'unit', testDir: 'unit' },
    {
      name: 'browser',
      testDir: 'tests',
      use: { minimalLab: true },
      ...needsBrowser
    },
    {
      name: 'benchmark',
      testDir: '../benchmarks',
      testMatch: 'panel.ts',
      ...needsBrowser
    },
    { name: 'screenshots', testMatch: 'screenshots.ts', ...needsBrowser }
  ],
  use: {
    actionTimeout: PATIENCE_MS,
    screenshot: 'only-on-failure',
    viewport: { width: 1280, height: 900 },
    launchOptions: {
      executablePath: chromium,
      args: [
        '--disable-background-networking',
        '--disable-component-update',
        '--disable-gpu',
        '--disable-quic',
        '--disable-sync',
        '--no-first-run'
      ]
    }
  }
});
