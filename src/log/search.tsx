/** The search box of a job's log. */

import {
  caretDownEmptyThinIcon,
  caretUpEmptyThinIcon
} from '@jupyterlab/ui-components';
import React from 'react';

import type { ILogMatches, ILogSource } from '../api';
import { messageOf } from '../api/client';
import { ActionButton } from '../components/actions';
import { useCounter, useJobsContext } from '../components/context';
import type { LogViewer } from './viewer';

const DEBOUNCE_MS = 250;

interface IFound extends ILogMatches {
  readonly query: string;
  readonly index: number;
  readonly error?: string;
}

/** Searches the whole log, on the server, and starts at the last match. */
export function LogSearch(props: {
  viewer: LogViewer;
  source: ILogSource;
}): React.JSX.Element {
  const { model, trans } = useJobsContext();
  const { viewer, source } = props;
  const [query, setQuery] = React.useState('');
  const [round, searchAgain] = useCounter();
  const [last, setFound] = React.useState<IFound | null>(null);
  const found = last?.query === query ? last : null;

  React.useEffect(() => {
    if (!query) {
      return;
    }
    const aborter = new AbortController();
    const search = async () => {
      const reply = await model.client
        .searchLog(source, query, aborter.signal)
        .catch((e: unknown) => ({
          lines: [],
          more: false,
          error: messageOf(e)
        }));
      if (!aborter.signal.aborted) {
        setFound({ ...reply, query, index: reply.lines.length - 1 });
      }
    };
    const timer = setTimeout(() => void search(), DEBOUNCE_MS);
    return () => {
      clearTimeout(timer);
      aborter.abort();
    };
  }, [model, query, round, source]);
  React.useEffect(
    () => viewer.find(found?.query ?? '', found?.lines[found.index]),
    [found, viewer]
  );

  const count = found?.lines.length ?? 0;
  const move = (by: number) => {
    // Wrapping around to the end searches again, since the log may have grown.
    if (found && (count === 0 || found.index + by < 0)) {
      searchAgain();
    } else if (found) {
      setFound({ ...found, index: (found.index + by) % count });
    }
  };
  const onKeyDown = (event: React.KeyboardEvent) => {
    if (event.key === 'Enter') {
      move(event.shiftKey ? 1 : -1);
    } else if (event.key === 'Escape') {
      setQuery('');
      viewer.node.focus();
    }
  };
  const statusText = () => {
    if (!found) {
      return trans.__('Searching…');
    }
    if (count === 0) {
      return found.error ?? trans.__('No matches');
    }
    return found.more
      ? trans.__('%1 of the last %2', found.index + 1, count)
      : trans.__('%1 of %2', found.index + 1, count);
  };
  return (
    <div className="jp-Jobs-logSearch" role="search">
      <input
        type="search"
        aria-label={trans.__('Search the log')}
        placeholder={trans.__('Search the log')}
        value={query}
        onChange={event => setQuery(event.target.value)}
        onKeyDown={onKeyDown}
      />
      <ActionButton
        icon={caretUpEmptyThinIcon}
        label={trans.__('Previous match')}
        hidesLabel
        disabled={count === 0}
        onClick={() => move(-1)}
      />
      <ActionButton
        icon={caretDownEmptyThinIcon}
        label={trans.__('Next match')}
        hidesLabel
        disabled={count === 0}
        onClick={() => move(1)}
      />
      <span role="status">{query && statusText()}</span>
    </div>
  );
}
