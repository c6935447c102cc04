import { ServerConnection } from '@jupyterlab/services';
import React from 'react';

import type { IJobParts, IListings, INews } from '../api';
import { messageOf } from '../client';
import { useIsVisible, useJobsContext, useModel } from './context';

export interface IFetched<T> {
  readonly value?: T;
  readonly error?: string;
}

interface IRefreshing {
  readonly type?: INews['type'];
  readonly version?: unknown;
  /** The least time between two loads, for what is large and changes often. */
  readonly pauseMs?: number;
}

/**
 * Loads a value while it is visible: at first, on a new connection, when `load`
 * or `version` changes, and on news. The last value stays meanwhile.
 */
export function useFetched<T>(
  load: () => Promise<T>,
  options: IRefreshing & { id?: string } = {}
): IFetched<T> {
  const { model } = useJobsContext();
  const { type, id, version, pauseMs } = options;
  const isVisible = useIsVisible();
  const epoch = useModel(() =>
    model.connectionStatus === 'connected' ? model.epoch : null
  );
  const [fetched, setFetched] = React.useState<IFetched<T>>({});
  const again = React.useRef<() => Promise<void>>();
  // It waits for a load that is under way, or quick changes would let none end.
  React.useEffect(() => void again.current?.(), [version]);
  React.useEffect(() => {
    if (!isVisible || epoch === null) {
      return;
    }
    const state = { isOver: false, isBusy: false, isStale: false };
    const refresh = async () => {
      Object.assign(state, { isStale: true });
      while (state.isStale && !state.isBusy && !state.isOver) {
        Object.assign(state, { isStale: false, isBusy: true });
        const result = await load().then(
          value => ({ value }),
          (error: unknown) =>
            // A lost connection has its own message.
            error instanceof ServerConnection.NetworkError
              ? null
              : { error: messageOf(error) }
        );
        setFetched(old => (state.isOver ? old : (result ?? old)));
        if (pauseMs) {
          await new Promise(resolve => setTimeout(resolve, pauseMs));
        }
        state.isBusy = false;
      }
    };
    const onNews = (_: unknown, news: INews) => {
      if (news.type === type && (!id || news.id === id)) {
        void refresh();
      }
    };
    model.news.connect(onNews);
    again.current = refresh;
    void refresh();
    return () => {
      again.current = undefined;
      state.isOver = true;
      model.news.disconnect(onNews);
    };
  }, [epoch, id, isVisible, load, model, pauseMs, type]);
  return fetched;
}

export function useJobPart<Part extends keyof IJobParts>(
  id: string,
  part: Part,
  options: IRefreshing = {}
): IFetched<IJobParts[Part]> {
  const { client } = useJobsContext().model;
  const load = React.useCallback(
    () => client.part(id, part),
    [client, id, part]
  );
  return useFetched(load, { ...options, id });
}

export function useListing<Name extends keyof IListings>(
  name: Name,
  options: IRefreshing = {}
): IFetched<IListings[Name]> {
  const { client } = useJobsContext().model;
  const load = React.useCallback(() => client.listing(name), [client, name]);
  return useFetched(load, options);
}

/** The value, or why it is not here. */
export function Loaded<T>(props: {
  from: IFetched<T>;
  children: (value: T) => React.ReactNode;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { value, error } = props.from;
  if (value !== undefined) {
    return <>{props.children(value)}</>;
  }
  return error === undefined ? (
    <p className="jp-Jobs-placeholder">{trans.__('Loading…')}</p>
  ) : (
    <p className="jp-Jobs-alert" role="alert">
      {error}
    </p>
  );
}
