import { expect } from '@playwright/test';
import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import fs from 'node:fs';
import net from 'node:net';
import os from 'node:os';
import path from 'node:path';
import { promisify } from 'node:util';

import type { IJob } from '../../src/api';

/** As on a JupyterHub, so that a request that forgets it fails. */
const BASE_PATH = '/user/ada';

const QUICK_SERVER = path.join(__dirname, '../../tests/quick_server.py');

const run = promisify(execFile);

/** A Jupyter server with a token, and a job service, in a folder of their own. */
export class Server {
  readonly token = randomUUID();

  static async create(logFile: string): Promise<Server> {
    const probe = net.createServer().listen(0, '127.0.0.1');
    await once(probe, 'listening');
    const { port } = probe.address() as net.AddressInfo;
    await once(probe.close(), 'close');
    return new Server(port, logFile);
  }

  private constructor(
    private readonly _port: number,
    private readonly _logFile: string
  ) {
    fs.mkdirSync(this.root);
    const settings = this._path('config/lab/user-settings/@jupyterlab');
    fs.mkdirSync(`${settings}/apputils-extension`, { recursive: true });
    fs.writeFileSync(
      `${settings}/apputils-extension/notification.jupyterlab-settings`,
      JSON.stringify({ checkForUpdates: false, fetchNews: 'false' })
    );
  }

  get url(): string {
    return `http://127.0.0.1:${this._port}${BASE_PATH}`;
  }

  /** The folder that JupyterLab shows. */
  get root(): string {
    return this._path('root');
  }

  get home(): string {
    return this._path('jobs');
  }

  get pid(): number | undefined {
    return this._jupyter?.pid;
  }

  /** Write the job service's configuration, before it first starts. */
  configure(yaml: string): void {
    fs.writeFileSync(this._path('config/jupyter_jobs.yaml'), yaml);
  }

  write(name: string, text: string): void {
    const file = path.join(this.root, name);
    fs.mkdirSync(path.dirname(file), { recursive: true });
    fs.writeFileSync(file, text);
  }

  remove(name: string): void {
    fs.rmSync(path.join(this.root, name));
  }

  read(name: string): string {
    return fs.readFileSync(path.join(this.root, name), 'utf8');
  }

  async start(): Promise<void> {
    const log = fs.openSync(this._logFile, 'a');
    const options = [
      `--config=${path.join(__dirname, 'jupyter_server_config.py')}`,
      `--port=${this._port}`,
      `--ServerApp.base_url=${BASE_PATH}`
    ];
    this._jupyter = spawn('python', [QUICK_SERVER, 'jupyterlab', ...options], {
      ...this._processOptions,
      stdio: ['ignore', log, log]
    });
    fs.closeSync(log);
    await expect(() => fetch(`${this.url}/api`)).toPass({
      intervals: [100],
      timeout: 60_000
    });
  }

  /** Stop the Jupyter server and its kernels. Jobs and the service go on. */
  async stop(): Promise<void> {
    const jupyter = this._jupyter;
    if (jupyter?.kill()) {
      // A request that comes during its shutdown can leave it hanging.
      const timer = setTimeout(() => jupyter.kill('SIGKILL'), 15_000);
      await once(jupyter, 'exit');
      clearTimeout(timer);
    }
  }

  async dispose(): Promise<void> {
    await this.stop();
    for (const job of await this.jobs('--active')) {
      await this.cli('kill', '--force', job.id);
    }
    await this.cli('service', 'stop');
    fs.rmSync(this._folder, { recursive: true, maxRetries: 5 });
  }

  async cli(...args: string[]): Promise<string> {
    const { stdout } = await run('jupyter-jobs', args, this._processOptions);
    return stdout.trim();
  }

  async jobs(...options: string[]): Promise<IJob[]> {
    return JSON.parse(await this.cli('list', '--json', ...options)) as IJob[];
  }

  async post(route: string): Promise<IJob> {
    const response = await fetch(
      `${this.url}/jupyterlab-jobs/api/v1/${route}`,
      {
        method: 'POST',
        body: '{}',
        headers: { Authorization: `token ${this.token}` }
      }
    );
    expect(response.ok).toBe(true);
    return (await response.json()) as IJob;
  }

  /** Start a shell script as a job, and return its id. */
  submit(name: string, script: string, ...options: string[]): Promise<string> {
    const command = ['sh', '-c', script];
    return this.cli(
      'run',
      '--detach',
      '--name',
      name,
      ...options,
      '--',
      ...command
    );
  }

  /** Something for a job to wait at until the test opens it. */
  gate(name: string): IGate {
    const file = this._path(`gate-${name}`);
    return {
      shell: `until [ -e '${file}' ]; do sleep 0.05; done`,
      python: [
        'import os, time',
        `while not os.path.exists('${file}'):`,
        '    time.sleep(0.05)'
      ].join('\n'),
      open: () => fs.writeFileSync(file, '')
    };
  }

  private get _processOptions() {
    const inherited = Object.entries(process.env).filter(
      ([name]) => !/^JUPYTERLAB_(JOBS|SETTINGS|WORKSPACES)_/.test(name)
    );
    const env = {
      ...Object.fromEntries(inherited),
      IPYTHONDIR: this._path('ipython'),
      JUPYTER_CONFIG_DIR: this._path('config'),
      JUPYTER_DATA_DIR: this._path('data'),
      JUPYTER_TOKEN: this.token,
      JUPYTERLAB_JOBS_HOME: this.home
    };
    return { cwd: this.root, env };
  }

  private _path(name: string): string {
    return path.join(this._folder, name);
  }

  private readonly _folder = fs.mkdtempSync(path.join(os.tmpdir(), 'jobs-ui-'));
  private _jupyter: ChildProcess | null = null;
}

export interface IGate {
  /** Code that waits, in each language. */
  readonly shell: string;
  readonly python: string;
  open(): void;
}
