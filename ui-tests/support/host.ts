import { test } from '@playwright/test';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import path from 'node:path';

export interface IHost {
  /** Its entry for the configuration. */
  readonly backend: object;
  readonly password: string;
}

/** Lend one of the test clusters, or skip the test if it cannot start. */
export async function withHost(
  kind: 'host' | 'slurm',
  use: (host: IHost) => Promise<void>
): Promise<void> {
  const keeper = spawn('python', [path.join(__dirname, 'ssh_host.py'), kind], {
    env: { ...process.env, PYTHONPATH: path.join(__dirname, '../../tests') },
    stdio: ['pipe', 'pipe', 'inherit']
  });
  const ended = once(keeper, 'exit');
  try {
    const [line] = (await once(keeper.stdout, 'data')) as [Buffer];
    const host = JSON.parse(String(line)) as IHost | { missing: string };
    if ('missing' in host) {
      test.skip(!process.env.NO_SKIPS, host.missing);
      throw new Error(host.missing);
    }
    await use(host);
  } finally {
    keeper.stdin.end();
    await ended;
  }
}
