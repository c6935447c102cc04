import { defineConfig } from '@playwright/test';
import { existsSync } from 'node:fs';
import path from 'node:path';

const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 30_000);

function findChromium(): string {
  const folders = (process.env.PATH ?? '').split(path.delimiter);
  const found = ['chromium', 'chromium-browser', 'google-chrome']
    .flatMap(name => folders.map(folder => path.join(folder, name)))
    .find(existsSync);
  if (!found) {
    throw new Error('No Chromium on PATH. Install it, or set CHROMIUM.');
  }
  return found;
}

export default defineConfig({
  workers: 2,
  reporter: 'list',
  timeout: 6 * PATIENCE_MS,
  expect: { timeout: PATIENCE_MS },
  projects: [
    { name: 'tests', testDir: 'tests' },
    { name: 'benchmark', testDir: '../benchmarks', testMatch: 'panel.ts' },
    { name: 'screenshots', testMatch: 'screenshots.ts' }
  ],
  use: {
    actionTimeout: PATIENCE_MS,
    screenshot: 'only-on-failure',
    viewport: { width: 1280, height: 900 },
    launchOptions: {
      executablePath: process.env.CHROMIUM || findChromium(),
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
