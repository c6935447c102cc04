/** The panel's section for backends, their nodes and their instances. */

import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import type { IBackendState, IInstance, INode } from '../api';
import { CommandButton } from '../components/actions';
import { useCounter, useJobsContext } from '../components/context';
import { Loaded, useListing } from '../components/fetch';
import { Notice } from '../components/text';
import { CommandIDs, type IJobChange } from '../tokens';
import { formatResources, formatSize } from '../utils/format';

/** Jobs that start and end refresh the backends at most this often. */
const MIN_PAUSE_MS = 10_000;
const MAX_NODES = 200;

/** The list of backends. A new `version` fetches it again. */
export function Instances({ version }: { version: number }): React.JSX.Element {
  const backendsVersion = `${version} ${useResourceChanges()}`;
  const backends = useListing('backends', { version: backendsVersion });
  const instances = useListing('instances', { version }).value?.instances ?? [];
  const { trans } = useJobsContext();
  return (
    <Loaded from={backends}>
      {value => (
        <ul className="jp-Jobs-entries" aria-label={trans.__('Backends')}>
          {value.backends.map(backend => (
            <Backend
              key={backend.name}
              backend={backend}
              instances={instances.filter(
                each => each.backend === backend.name
              )}
            />
          ))}
        </ul>
      )}
    </Loaded>
  );
}

/** A counter that is incremented soon after jobs take or free resources. */
function useResourceChanges(): number {
  const { model } = useJobsContext();
  const [count, increment] = useCounter();
  React.useEffect(() => {
    let [timer, last] = [0, -Infinity];
    const onChange = (_: unknown, { job, before }: IJobChange) => {
      if (
        !timer &&
        (job.status !== before?.status || job.reason !== before.reason)
      ) {
        const pause = Math.max(1000, last + MIN_PAUSE_MS - performance.now());
        timer = window.setTimeout(() => {
          [timer, last] = [0, performance.now()];
          increment();
        }, pause);
      }
    };
    model.jobChanged.connect(onChange);
    return () => {
      clearTimeout(timer);
      model.jobChanged.disconnect(onChange);
    };
  }, [increment, model]);
  return count;
}

function Backend(props: {
  backend: IBackendState;
  instances: readonly IInstance[];
}) {
  const { trans } = useJobsContext();
  const { backend, instances } = props;
  const { name, type, state, nodes } = backend;
  const states: Record<string, string | undefined> = {
    ready: trans.__('Ready'),
    unreachable: trans.__('Unreachable'),
    needs_sign_in: trans.__('Needs sign-in')
  };
  return (
    <li>
      <div className="jp-Jobs-entryHead">
        <span className="jp-Jobs-name">
          {name}{' '}
          {type !== name && <span className="jp-Jobs-muted">{type}</span>}
        </span>
        <span className="jp-Jobs-badge" data-state={state}>
          {states[state]}
        </span>
      </div>
      <Notice text={backend.message} />
      {state === 'needs_sign_in' && backend.has_sign_in && (
        <CommandButton command={CommandIDs.signIn} args={{ backend: name }} />
      )}
      {nodes.length > 0 && <p>{describeFree(nodes, trans)}</p>}
      {nodes.length > 1 && (
        <Collapsible
          title={trans._n('%1 node', '%1 nodes', nodes.length)}
          rows={nodes
            .slice(0, MAX_NODES)
            .map(node => [
              node.name,
              `${node.state} · ${describeFree([node], trans)}`
            ])}
        />
      )}
      {instances.length > 0 && (
        <Collapsible
          title={trans._n('%1 instance', '%1 instances', instances.length)}
          rows={instances.map(each => [
            each.name,
            formatResources(each, trans)
          ])}
        />
      )}
    </li>
  );
}

function Collapsible(props: { title: string; rows: [string, string][] }) {
  return (
    <details>
      <summary>{props.title}</summary>
      <dl className="jp-Jobs-definitions">
        {props.rows.map(([name, value]) => (
          <React.Fragment key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </React.Fragment>
        ))}
      </dl>
    </details>
  );
}

function describeFree(
  nodes: readonly INode[],
  trans: TranslationBundle
): string {
  const amounts = (
    key: 'cpus' | 'memory' | 'gpus',
    format: (n: number) => string = String
  ) => {
    const sum = (side: 'free' | 'total') =>
      nodes.reduce((all, node) => all + (node[side][key] ?? 0), 0);
    // Not every engine says what is free.
    const isKnown = nodes.some(node => node.free[key] !== null);
    return (
      sum('total') > 0 &&
      ([isKnown ? format(sum('free')) : '?', format(sum('total'))] as const)
    );
  };
  const [gpus, cpus, memory] = [
    amounts('gpus'),
    amounts('cpus'),
    amounts('memory', formatSize)
  ];
  const parts = [
    gpus && trans.__('%1 of %2 GPUs', ...gpus),
    cpus && trans.__('%1 of %2 CPUs', ...cpus),
    memory && trans.__('%1 of %2', ...memory)
  ];
  return trans.__('Free: %1', parts.filter(Boolean).join(', '));
}
