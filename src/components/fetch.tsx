/** Hooks that fetch data from the service and keep it current. */

import { ServerConnection } from '@jupyterlab/services';
import React from 'react';

import type { IJobParts, IListings, INews } from '../api';
import { messageOf } from '../api/client';
import { useIsVisible, useJobsContext, useModel } from './context';

/**
 * The latest result of a fetch. Neither key is set until the first one ends.
 */
export interface IFetched<T> {
  readonly value?: T;
  readonly error?: string;
}

interface IRefreshOptions {
  /** Load again on news of this type. */
  readonly type?: INews['type'];
  /** Load again when this changes. */
  readonly version?: unknown;
  /** The minimum time between loads, for large values that change often. */
  readonly pauseMs?: number;
}

/**
 * Call `load` while the widget is visible: at first, after reconnecting, when
 * `load` or `version` changes, and on news of the given `type`. The last value
 * is kept until the next one arrives.
 */
export function useFetched<T>(
  load: () => Promise<T>,
  options: IRefreshOptions & { id?: string } = {}
): IFetched<T> {
  const { model } = useJobsContext();
  const { type, id, version, pauseMs } = options;
  const isVisible = useIsVisible();
  const epoch = useModel(() =>
    model.connectionStatus === 'connected' ? model.epoch : null
  );
  const [fetched, setFetched] = React.useState<IFetched<T>>({});
  const refreshRef = React.useRef<() => Promise<void>>();
  // A new version waits for the running load and does not cancel it. Otherwise
  // no load would finish while versions change quickly.
  React.useEffect(() => void refreshRef.current?.(), [version]);
  React.useEffect(() => {
    if (!isVisible || epoch === null) {
      return;
    }
    const state = { isCancelled: false, isBusy: false, isStale: false };
    const refresh = async () => {
      Object.assign(state, { isStale: true });
      while (state.isStale && !state.isBusy && !state.isCancelled) {
        Object.assign(state, { isStale: false, isBusy: true });
        const result = await load().then(
          value => ({ value }),
          (error: unknown) =>
            // A lost connection has its own message.
            error instanceof ServerConnection.NetworkError
              ? null
              : { error: messageOf(error) }
        );
        setFetched(old => (state.isCancelled ? old : (result ?? old)));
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
    refreshRef.current = refresh;
    void refresh();
    return () => {
      refreshRef.current = undefined;
      state.isCancelled = true;
      model.news.disconnect(onNews);
    };
  }, [epoch, id, isVisible, load, model, pauseMs, type]);
  return fetched;
}

/** Fetch one of a job's resources; see `useFetched`. */
export function useJobPart<Part extends keyof IJobParts>(
  id: string,
  part: Part,
  options: IRefreshOptions = {}
): IFetched<IJobParts[Part]> {
  const { client } = useJobsContext().model;
  const load = React.useCallback(
    () => client.part(id, part),
    [client, id, part]
  );
  return useFetched(load, { ...options, id });
}

/** Fetch a top-level resource; see `useFetched`. */
export function useListing<Name extends keyof IListings>(
  name: Name,
  options: IRefreshOptions = {}
): IFetched<IListings[Name]> {
  const { client } = useJobsContext().model;
  const load = React.useCallback(() => client.listing(name), [client, name]);
  return useFetched(load, options);
}

/** Renders a fetched value, or else a loading message or the error. */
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
