/** The WebSocket on which the service reports changes. */

import type { Update } from '.';

const FIRST_RETRY_MS = 250;
const MAX_RETRY_MS = 15_000;

/** The service pings every 15 s, so a socket this silent is dead. */
const TIMEOUT_MS = 45_000;

/**
 * Delivers updates in order, and reconnects with backoff when the socket is
 * lost.
 */
export class UpdateSocket {
  constructor(
    private readonly _create: () => WebSocket,
    private readonly _listener: UpdateSocket.IListener
  ) {}

  /** Open the socket now, unless it is open or opening. */
  open(): void {
    if (this._socket) {
      return;
    }
    const socket = (this._socket = this._create());
    socket.onmessage = (event: MessageEvent<string>) => {
      this._setTimer(() => this.drop(), TIMEOUT_MS);
      const update = JSON.parse(event.data) as Update;
      this._handling = this._handling.then(() => this._handle(socket, update));
    };
    socket.onclose = () => this.drop();
    this._handling = Promise.resolve();
    this._setTimer(() => this.drop(), TIMEOUT_MS);
  }

  close(): void {
    if (this._socket) {
      this._socket.onmessage = this._socket.onclose = null;
      this._socket.close();
      this._socket = null;
    }
  }

  /** Close the socket, tell the listener, and reconnect after a pause. */
  drop(): void {
    if (!this._socket) {
      return;
    }
    this.close();
    this._setTimer(() => this.open(), this._retryMs);
    this._retryMs = Math.min(2 * this._retryMs, MAX_RETRY_MS);
    this._listener.onLost();
  }

  private async _handle(socket: WebSocket, update: Update): Promise<void> {
    const isCurrent = () => socket === this._socket;
    try {
      if (isCurrent()) {
        await this._listener.onUpdate(update, isCurrent);
        this._retryMs = FIRST_RETRY_MS;
      }
    } catch (error) {
      console.warn('jupyterlab-jobs could not apply an update.', error);
      if (isCurrent()) {
        this.drop();
      }
    }
  }

  private _setTimer(callback: () => void, delayMs: number): void {
    window.clearTimeout(this._timer);
    this._timer = window.setTimeout(callback, delayMs);
  }

  private _handling = Promise.resolve();
  private _retryMs = FIRST_RETRY_MS;
  private _socket: WebSocket | null = null;
  private _timer = 0;
}

export namespace UpdateSocket {
  export interface IListener {
    /**
     * Later updates wait until this settles, and a rejection drops the socket.
     * `isCurrent` tells whether the socket has been lost in the meantime.
     */
    onUpdate(update: Update, isCurrent: () => boolean): Promise<void>;
    onLost(): void;
  }
}
