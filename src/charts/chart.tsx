/** The React component around one line chart. */

import React from 'react';

import type { IChart } from '../api';
import { ActionButton } from '../components/actions';
import { useJobsContext } from '../components/context';
import { formatSize } from '../utils/format';
import type { ISeries, Plot } from './plot';

const EXAMPLE = `from jupyterlab_jobs import report
report(loss=0.3, step=7, progress=0.25)`;

/** Shown in place of charts: how a job reports metrics. */
export function NoMetrics(): React.JSX.Element {
  const { trans } = useJobsContext();
  return (
    <>
      <p className="jp-Jobs-muted">
        {trans.__('None were reported. A job draws its own charts with:')}
      </p>
      <pre className="jp-Jobs-code">{EXAMPLE}</pre>
    </>
  );
}

export interface IChartProps {
  chart: IChart;
  title: string;
  format: (value: number) => string;
  minAxisTop?: number;
  /** In a sweep's chart, the trial to highlight. */
  focus?: number;
}

/** A chart with its title, latest value and range. */
export function Chart(props: IChartProps): React.JSX.Element {
  const { chart, title, format, minAxisTop, focus } = props;
  const { trans } = useJobsContext();
  const { axis, lines } = chart;
  const host = React.useRef<HTMLDivElement>(null);
  const [plot, setPlot] = React.useState<Plot | null>(null);
  const [isLogarithmic, setLogarithmic] = React.useState(false);
  const isOverlay = lines.some(line => line.trial !== undefined);
  const labelOf = ({ attempt, label }: IChart['lines'][number]) =>
    label ??
    (lines.length === 1 && attempt === 1
      ? trans.__('Value')
      : trans.__('Attempt %1', attempt));
  // Compared as text, so that the plot is not recreated when only points change.
  const series = JSON.stringify(
    lines.map((line, at): ISeries => ({
      label: labelOf(line),
      styleIndex: line.trial ?? at
    }))
  );

  React.useEffect(() => {
    const axisLabel = {
      time: trans.__('Time'),
      step: trans.__('Step'),
      count: trans.__('Report')
    }[axis];
    const made = import('./plot').then(({ Plot }) => {
      const options = {
        axis,
        axisLabel,
        series: JSON.parse(series) as ISeries[],
        isOverlay,
        format,
        isLogarithmic,
        isSize: format === formatSize,
        minAxisTop
      };
      const fresh = host.current && new Plot(host.current, options);
      setPlot(fresh);
      return fresh;
    });
    return () => {
      setPlot(null);
      void made.then(old => old?.dispose());
    };
  }, [axis, format, isLogarithmic, isOverlay, minAxisTop, series, trans]);
  React.useEffect(() => plot?.show(lines), [lines, plot]);
  const focused = lines.findIndex(line => isOverlay && line.trial === focus);
  React.useEffect(() => plot?.focus(focused), [focused, plot]);

  const values = lines.flatMap(line => line.y);
  const finite = values.filter(value => value !== null);
  const shown = (value: number | null) =>
    value === null || !isFinite(value) ? trans.__('not finite') : format(value);
  const range = trans.__(
    'lowest %1, highest %2',
    shown(finite.reduce((a, b) => Math.min(a, b), Infinity)),
    shown(finite.reduce((a, b) => Math.max(a, b), -Infinity))
  );
  return (
    <figure
      className="jp-Jobs-chart"
      aria-label={title}
      data-overlay={isOverlay}
    >
      <figcaption>
        <span className="jp-Jobs-name" title={title}>
          {title}
        </span>
        {!isOverlay && (
          <strong title={trans.__('The latest value')}>
            {shown(values.at(-1) ?? null)}
          </strong>
        )}
        <span className="jp-Jobs-muted" title={range}>
          {range}
        </span>
        {minAxisTop === undefined && (
          <ActionButton
            label={trans.__('Log scale')}
            aria-pressed={isLogarithmic}
            onClick={() => setLogarithmic(!isLogarithmic)}
          />
        )}
      </figcaption>
      <div ref={host} aria-hidden="true" />
    </figure>
  );
}
