import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import type { IJob, ILogSource } from '../api';
import { useJobsContext } from '../components/context';
import { rankCount } from '../job';

type Rank = ILogSource['rank'];

export function ranksOf(job: IJob): Rank[] {
  return [undefined, ...Array(rankCount(job)).keys()];
}

export function rankLabel(rank: Rank, trans: TranslationBundle): string {
  return rank === undefined ? trans.__('All ranks') : trans.__('Rank %1', rank);
}

/** Nothing, for a job of one process. */
export function RankSelect(props: {
  job: IJob;
  rank: Rank;
  onChange: (rank: Rank) => void;
}): React.JSX.Element | null {
  const { trans } = useJobsContext();
  const ranks = ranksOf(props.job);
  return rankCount(props.job) > 1 ? (
    <select
      aria-label={trans.__('Rank')}
      value={props.rank ?? ''}
      onChange={event => props.onChange(ranks[event.target.selectedIndex])}
    >
      {ranks.map(rank => (
        <option key={rank ?? ''} value={rank ?? ''}>
          {rankLabel(rank, trans)}
        </option>
      ))}
    </select>
  ) : null;
}
