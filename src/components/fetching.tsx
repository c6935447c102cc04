import { ServerConnection } from '@jupyterlab/services';
import React from 'react';

import type { IJobParts, IListings, INews } from '../api';
import { messageOf } from '../client';
import { useIsVisible, useJobsContext, useModel } from './context';

export interface IFetched<T> {
  readonly value?: T;
  readonly error?: string;
}

/**
 * Loads a value while it is visible: at first, on a new connection, when `load`
 * or `version` changes, and on news. The last value stays meanwhile.
 */
export function useFetched<T>(
  load: () => Promise<T>,
  options: { type?: INews['type']; id?: string; version?: unknown } = {}
): IFetched<T> {
  const { model } = useJobsContext();
  const { type, id, version } = options;
  const isVisible = useIsVisible();
  const epoch = useModel(() =>
    model.connectionStatus === 'connected' ? model.epoch : null
  );
  const [fetched, setFetched] = React.useState<IFetched<T>>({});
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
        state.isBusy = false;
      }
    };
    const onNews = (_: unknown, news: INews) => {
      if (news.type === type && (!id || news.id === id)) {
        void refresh();
      }
    };
    model.news.connect(onNews);
    void refresh();
    return () => {
      state.isOver = true;
      model.news.disconnect(onNews);
    };
  }, [epoch, id, isVisible, load, model, type, version]);
  return fetched;
}

export function useJobPart<Part extends keyof IJobParts>(
  id: string,
  part: Part,
  options: { type?: INews['type']; version?: unknown } = {}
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
  options: { type?: INews['type']; version?: unknown } = {}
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
