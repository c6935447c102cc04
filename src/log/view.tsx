/** The React component around a `LogViewer`. */

import { caretDownIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { IJob, ILogSource, INews } from '../api';
import { ActionButton } from '../components/actions';
import {
  useJobsContext,
  useModel,
  useSettings,
  useSignal
} from '../components/context';
import { isLive } from '../utils/job';
import type { LogViewer } from './viewer';

/** Mounts a viewer's node, and passes it the job's news and the settings. */
export function LogView(props: {
  viewer: LogViewer;
  job: IJob;
  attempt: ILogSource['attempt'];
  rank: ILogSource['rank'];
  /** In a sidebar, lines wrap and have no times whatever the settings say. */
  isNarrow?: boolean;
}): React.JSX.Element {
  const { model, trans } = useJobsContext();
  const { viewer, job, attempt, rank, isNarrow } = props;
  const { id, status } = job;
  const { systemLines: system, timestamps, wrap } = useSettings();
  const { follows, isTruncated, isEmpty, error } = useSignal(
    viewer.changed,
    () => viewer.state
  );
  const epoch = useModel(() => model.epoch);
  const host = React.useRef<HTMLDivElement>(null);

  React.useEffect(() => {
    const { node } = viewer;
    const attributes = {
      class: 'jp-Jobs-logScreen',
      role: 'log',
      tabindex: '0',
      'aria-label': trans.__('Job log'),
      // A screen reader would otherwise recite a flood.
      'aria-live': 'off',
      'data-jp-suppress-context-menu': ''
    };
    Object.entries(attributes).forEach(pair => node.setAttribute(...pair));
    host.current?.append(node);
  }, [trans, viewer]);
  React.useEffect(
    () => viewer.show({ id, attempt, rank, system }),
    [attempt, id, rank, system, viewer]
  );
  React.useEffect(() => viewer.refresh(), [epoch, status, viewer]);
  React.useEffect(() => viewer.relayout(), [timestamps, viewer, wrap]);
  React.useEffect(() => {
    const onNews = (_: unknown, news: INews) => {
      if (news.type === 'output' && news.id === id) {
        viewer.refresh();
      }
    };
    model.news.connect(onNews);
    return () => void model.news.disconnect(onNews);
  }, [id, model, viewer]);

  const emptyNote = isLive(job)
    ? trans.__('No output yet.')
    : rank === undefined
      ? trans.__('This job printed nothing.')
      : trans.__('This rank printed nothing.');
  return (
    <div
      className="jp-Jobs-log"
      data-wrap={isNarrow ?? wrap}
      data-timestamps={timestamps && !isNarrow}
    >
      <div className="jp-Jobs-logNote" role="status">
        {error === null
          ? isEmpty && emptyNote
          : trans.__('Could not read the log: %1', error)}
      </div>
      {isTruncated && (
        <ActionButton
          label={trans.__('Show Earlier Lines')}
          onClick={() => viewer.showEarlier()}
        />
      )}
      <div className="jp-Jobs-logHost" ref={host} />
      {!follows && (
        <ActionButton
          className="jp-Jobs-button jp-Jobs-logToEnd"
          icon={caretDownIcon}
          label={trans.__('Go to End')}
          onClick={() => {
            viewer.follow(true);
            viewer.node.focus();
          }}
        />
      )}
    </div>
  );
}
