/** The choice of which rank's log to show, for jobs with several processes. */

import type { TranslationBundle } from '@jupyterlab/translation';
import React from 'react';

import type { IJob, ILogSource } from '../api';
import { useJobsContext } from '../components/context';
import { rankCount } from '../utils/job';

type Rank = ILogSource['rank'];

/** The choices: undefined for all ranks, then each rank. */
export function ranksOf(job: IJob): Rank[] {
  return [undefined, ...Array(rankCount(job)).keys()];
}

export function rankLabel(rank: Rank, trans: TranslationBundle): string {
  return rank === undefined ? trans.__('All ranks') : trans.__('Rank %1', rank);
}

/** A drop-down list of ranks. Renders nothing for a job with one process. */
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
