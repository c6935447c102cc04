import { expect } from '@playwright/test';
import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { randomInt, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { promisify } from 'node:util';

import type { IJob } from '../../src/api';

/** As on a JupyterHub, so that a request that forgets the prefix fails. */
const BASE_PATH = '/user/ada';
const JOBS_API = 'jupyterlab-jobs/api/v1';

/** What `minimalLab` turns off. None of these shares a command or a key with us. */
const UNUSED_PLUGINS = [
  'apputils-extension:announcements',
  'apputils-extension:splash',
  'audio-extension',
  'celltags-extension',
  'console-extension',
  'csvviewer-extension',
  'debugger-extension',
  'extensionmanager-extension',
  'fileeditor-extension',
  'help-extension',
  'htmlviewer-extension',
  'imageviewer-extension',
  'inspector-extension',
  'logconsole-extension',
  'lsp-extension',
  'markdownviewer-extension',
  'mermaid-extension',
  'metadataform-extension',
  'notebook-extension:language-server',
  'notebook-extension:toc',
  'notebook-extension:update-raw-mimetype',
  'pluginmanager-extension',
  'toc-extension',
  'video-extension',
  'workspaces-extension'
];

const run = promisify(execFile);

/** Something for a job to wait at until the test opens it. */
export interface IGate {
  /** Code that waits, in each language. */
  readonly shell: string;
  readonly python: string;
  open(): void;
}

/** A Jupyter server with a token, and a job service, in a folder of their own. */
export class Server {
  readonly token = randomUUID();

  constructor(
    private readonly _logFile: string,
    isMinimal: boolean
  ) {
    const disabled = (isMinimal ? UNUSED_PLUGINS : []).map(
      name => [`@jupyterlab/${name}`, true] as const
    );
    writeFile(
      this._path('config/labconfig/page_config.json'),
      JSON.stringify({
        buildCheck: false,
        disabledExtensions: Object.fromEntries(disabled)
      })
    );
    fs.mkdirSync(path.dirname(_logFile), { recursive: true });
    this._resetFiles();
  }

  get url(): string {
    return `http://127.0.0.1:${this._port}${BASE_PATH}`;
  }

  /** The folder that JupyterLab shows. */
  get root(): string {
    return this._path('root');
  }

  /** The job service's folder. */
  get home(): string {
    return this._path('jobs');
  }

  get pid(): number | undefined {
    return this._jupyter?.pid;
  }

  /** Write the job service's configuration for this test. */
  configure(yaml: string): void {
    writeFile(this._configFile, yaml);
  }

  write(name: string, text: string): void {
    writeFile(path.join(this.root, name), text);
  }

  remove(name: string): void {
    fs.rmSync(path.join(this.root, name));
  }

  read(name: string): string {
    return fs.readFileSync(path.join(this.root, name), 'utf8');
  }

  /** Start the Jupyter server. It moves on to another port if its own is taken. */
  async start(): Promise<void> {
    const log = fs.openSync(this._logFile, 'a');
    const command = [
      path.join(__dirname, 'jupyter_lab.py'),
      `--port=${this._port}`,
      `--ServerApp.base_url=${BASE_PATH}`
    ];
    const jupyter = (this._jupyter = spawn('python', command, {
      ...this._processOptions,
      stdio: ['ignore', log, log]
    }));
    fs.closeSync(log);
    const info = this._path(`data/runtime/jpserver-${jupyter.pid ?? 0}.json`);
    await expect
      .poll(
        () => {
          const text = fs.existsSync(info) && fs.readFileSync(info, 'utf8');
          if (!text || !text.trimEnd().endsWith('}')) {
            return false;
          }
          this._port = (JSON.parse(text) as { port: number }).port;
          return fetch(`${this.url}/api`).then(Boolean, () => false);
        },
        { intervals: [100], message: `Jupyter starts; see ${this._logFile}` }
      )
      .toBe(true);
  }

  /** Stop the Jupyter server and its kernels. Jobs and the service go on. */
  async stop(): Promise<void> {
    const jupyter = this._jupyter;
    this._jupyter = null;
    if (jupyter?.kill()) {
      // A request that comes during its shutdown can leave it hanging.
      const timer = setTimeout(() => jupyter.kill('SIGKILL'), 15_000);
      await once(jupyter, 'exit');
      clearTimeout(timer);
    }
  }

  /** Remove all that a test left: kernels, terminals, jobs, files and settings. */
  async reset(): Promise<void> {
    if (!this._jupyter) {
      await this.start();
    }
    await this._deleteAll('api/sessions', 'id');
    await this._deleteAll('api/terminals', 'name');
    await this._deleteSchedulesAndJobs();
    if (fs.existsSync(this._configFile)) {
      // The service would go on talking to the backends of this test.
      await this.cli('service', 'stop');
      removeAll(this.home, this._configFile);
    }
    this._resetFiles();
  }

  async dispose(): Promise<void> {
    await this.stop();
    await this.cli('service', 'stop');
    removeAll(this._folder);
  }

  /** Run `jupyter jobs`, and return what it printed. */
  async cli(...args: string[]): Promise<string> {
    const { stdout } = await run('jupyter-jobs', args, this._processOptions);
    return stdout.trim();
  }

  /** The jobs that pass a query, such as `active=1`, newest first. */
  async jobs(query = ''): Promise<IJob[]> {
    const route = `${JOBS_API}/jobs?limit=1000&${query}`;
    return (await this._request<{ jobs: IJob[] }>('GET', route)).jobs;
  }

  /** Post to a route of the job service that returns a job. */
  post(route: string, body = {}): Promise<IJob> {
    return this._request('POST', `${JOBS_API}/${route}`, body);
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

  /** Make a gate that is closed. */
  gate(name: string): IGate {
    const file = this._path(`gates/${name}`);
    return {
      shell: `until [ -e '${file}' ]; do sleep 0.05; done`,
      python: [
        'import os, time',
        `while not os.path.exists('${file}'):`,
        '    time.sleep(0.05)'
      ].join('\n'),
      open: () => writeFile(file, '')
    };
  }

  private async _deleteAll(route: string, key: string): Promise<void> {
    const items = await this._request<Record<string, string>[]>('GET', route);
    for (const item of items) {
      await this._request('DELETE', `${route}/${item[key] ?? ''}`);
    }
  }

  private async _deleteSchedulesAndJobs(): Promise<void> {
    const { schedules } = await this._request<{ schedules: { id: string }[] }>(
      'GET',
      `${JOBS_API}/schedules`
    );
    for (const { id } of schedules) {
      await this._request('DELETE', `${JOBS_API}/schedules/${id}`);
    }
    for (const { id } of await this.jobs('active=1&trials=0')) {
      await this.post(`jobs/${id}/kill`, { force: true });
    }
    await expect.poll(() => this.jobs('active=1')).toEqual([]);
    for (const { id } of await this.jobs('trials=0')) {
      await this._request('DELETE', `${JOBS_API}/jobs/${id}`);
    }
  }

  private _resetFiles(): void {
    // The root itself stays, since it is the server's working folder.
    fs.mkdirSync(this.root, { recursive: true });
    removeAll(
      ...fs.readdirSync(this.root).map(name => path.join(this.root, name)),
      this._path('config/lab'),
      this._path('gates')
    );
    writeFile(
      this._path(
        'config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings'
      ),
      JSON.stringify({ checkForUpdates: false, fetchNews: 'false' })
    );
  }

  private async _request<T>(method: string, route: string, body?: object) {
    const response = await fetch(`${this.url}/${route}`, {
      method,
      body: JSON.stringify(body),
      headers: { Authorization: `token ${this.token}` }
    });
    const text = await response.text();
    if (!response.ok) {
      throw new Error(`${method} ${route} gave ${response.status}: ${text}`);
    }
    return (text && JSON.parse(text)) as T;
  }

  private get _configFile(): string {
    return this._path('config/jupyter_jobs.yaml');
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
  /**
   * Below the ports that the system hands to outgoing connections, one of which
   * could otherwise take it while the server starts or restarts.
   */
  private _port = randomInt(20_000, 32_000);
}

function writeFile(file: string, text: string): void {
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, text);
}

function removeAll(...paths: string[]): void {
  for (const each of paths) {
    fs.rmSync(each, { force: true, maxRetries: 5, recursive: true });
  }
}
