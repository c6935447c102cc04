import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import type {
  IJob,
  IJobsClient,
  IJobsPage,
  IJobsQuery,
  ILogChunk,
  ILogPage,
  LogQuery,
  LogStream
} from './tokens';

const API_PATH = 'jupyterlab-jobs/api/v1';

type Query = Record<string, string | number | undefined>;

type OutputLine =
  | { type: 'text'; stream: LogStream; offset: number; data: string }
  | { type: 'end'; cursor: string; behind: number };

export class JobsClient implements IJobsClient {
  constructor(private readonly _settings: ServerConnection.ISettings) {}

  async check(): Promise<void> {
    await this._request('status');
  }

  async list({ active, cursor, limit }: IJobsQuery): Promise<IJobsPage> {
    const query = { active: active ? 1 : undefined, cursor, limit };
    const response = await this._request('jobs', query);
    return (await response.json()) as IJobsPage;
  }

  async get(id: string): Promise<IJob | null> {
    try {
      const response = await this._request(jobRoute(id));
      const job = (await response.json()) as IJob;
      // The route also answers to a name that looks like an id.
      return job.id === id ? job : null;
    } catch (error) {
      if (isNotFound(error)) {
        return null;
      }
      throw error;
    }
  }

  async kill(id: string, force: boolean): Promise<void> {
    await this._post(`${jobRoute(id)}/kill`, { force });
  }

  async restart(id: string): Promise<void> {
    await this._post(`${jobRoute(id)}/restart`, {});
  }

  async remove(id: string): Promise<void> {
    await this._request(jobRoute(id), {}, { method: 'DELETE' });
  }

  async readLog(id: string, query: LogQuery): Promise<ILogPage> {
    const route = `${jobRoute(id)}/output`;
    const response = await this._request(route, { ...query, rich: 0 });
    const chunks: ILogChunk[] = [];
    for (const json of (await response.text()).split('\n').filter(Boolean)) {
      const line = JSON.parse(json) as OutputLine;
      switch (line.type) {
        case 'text':
          chunks.push({
            stream: line.stream,
            offset: line.offset,
            bytes: decodeBase64(line.data)
          });
          break;
        case 'end':
          return { chunks, cursor: line.cursor, behind: line.behind };
      }
    }
    throw new ServerConnection.NetworkError(
      new TypeError('The response was cut short.')
    );
  }

  logUrl(id: string, plain: boolean): string {
    return buildUrl(this._settings.baseUrl, `${jobRoute(id)}/log`, {
      plain: plain ? 1 : undefined,
      system: 1,
      ...this._credentials()
    });
  }

  openUpdates(): WebSocket {
    const url = buildUrl(this._settings.wsUrl, 'updates', this._credentials());
    return new this._settings.WebSocket(url);
  }

  /** Links and sockets send no headers, so these go in the address. */
  private _credentials(): Query {
    const { appendToken, token } = this._settings;
    return {
      _xsrf: /(?:^|;\s*)_xsrf=([^;]*)/.exec(document.cookie)?.[1],
      // On the page's own host the login cookie does, and no token is logged.
      token: appendToken && token ? token : undefined
    };
  }

  private _post(route: string, body: object): Promise<Response> {
    const init = { method: 'POST', body: JSON.stringify(body) };
    return this._request(route, {}, init);
  }

  private async _request(
    route: string,
    query: Query = {},
    init: RequestInit = {}
  ): Promise<Response> {
    const settings = this._settings;
    const url = buildUrl(settings.baseUrl, route, query);
    const response = await ServerConnection.makeRequest(url, init, settings);
    if (!response.ok) {
      throw await ServerConnection.ResponseError.create(response);
    }
    return response;
  }
}

export function isNotFound(error: unknown): boolean {
  return (
    error instanceof ServerConnection.ResponseError &&
    error.response.status === 404
  );
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

function jobRoute(id: string): string {
  return `jobs/${encodeURIComponent(id)}`;
}

function buildUrl(base: string, route: string, query: Query): string {
  const search = new URLSearchParams();
  for (const [key, value] of Object.entries(query)) {
    if (value !== undefined) {
      search.set(key, String(value));
    }
  }
  const url = URLExt.join(base, API_PATH, route);
  return [url, search.toString()].filter(Boolean).join('?');
}

function decodeBase64(data: string): Uint8Array {
  return Uint8Array.from(atob(data), character => character.charCodeAt(0));
}
