import type { Update } from './api';

const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 15_000;

/** The service pings every 15 s, so a socket this silent is dead. */
const SILENCE_MS = 45_000;

/** The one socket that carries all updates. It reopens itself when lost. */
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
      this._setTimer(() => this.drop(), SILENCE_MS);
      const update = JSON.parse(event.data) as Update;
      this._handling = this._handling.then(() => this._handle(socket, update));
    };
    socket.onclose = () => this.drop();
    this._handling = Promise.resolve();
    this._setTimer(() => this.drop(), SILENCE_MS);
  }

  close(): void {
    if (this._socket) {
      this._socket.onmessage = this._socket.onclose = null;
      this._socket.close();
      this._socket = null;
    }
  }

  /** Give up on the socket, and open another after a pause. */
  drop(): void {
    if (!this._socket) {
      return;
    }
    this.close();
    this._setTimer(() => this.open(), this._retryMs);
    this._retryMs = Math.min(2 * this._retryMs, LAST_RETRY_MS);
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
