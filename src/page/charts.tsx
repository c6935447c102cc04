import React from 'react';

import type { IChart, IJob } from '../api';
import { ActionButton, CommandButton } from '../components/actions';
import { useJobsContext } from '../components/context';
import { Loaded, useJobPart } from '../components/fetching';
import { formatNumber, formatSize } from '../format';
import { isLive } from '../job';
import { CommandIDs } from '../tokens';
import type { Plot } from './plot';

const EXAMPLE = `from jupyterlab_jobs import report
report(loss=0.3, step=7, progress=0.25)`;

const percent = (value: number) => `${Math.round(value)}%`;

export function ChartsTab({ job }: { job: IJob }): React.JSX.Element {
  const { trans } = useJobsContext();
  const fetched = useJobPart(job.id, 'charts', {
    type: 'readings',
    version: job.status
  });
  const resources: Record<string, Omit<IChartProps, 'chart'> | undefined> = {
    cpus: { title: trans.__('CPUs busy'), format: formatNumber, leastTop: 1 },
    memory: { title: trans.__('Memory'), format: formatSize, leastTop: 1024 },
    gpu_percent: { title: trans.__('GPU use'), format: percent, leastTop: 100 },
    gpu_memory: {
      title: trans.__('GPU memory'),
      format: formatSize,
      leastTop: 1024
    }
  };
  return (
    <Loaded from={fetched}>
      {({ metrics, usage }) => (
        <>
          <section>
            <header>
              <h2>{trans.__('Metrics')}</h2>
              {metrics.length > 0 && (
                <CommandButton
                  command={CommandIDs.downloadMetrics}
                  args={{ id: job.id }}
                />
              )}
            </header>
            {metrics.length === 0 && (
              <>
                <p className="jp-Jobs-muted">
                  {trans.__(
                    'None were reported. A job draws its own charts with:'
                  )}
                </p>
                <pre className="jp-Jobs-code">{EXAMPLE}</pre>
              </>
            )}
            <div className="jp-Jobs-charts">
              {metrics.map(chart => (
                <Chart
                  key={chart.name}
                  chart={chart}
                  title={chart.name}
                  format={formatNumber}
                />
              ))}
            </div>
          </section>
          <section>
            <h2>{trans.__('Resources')}</h2>
            {usage.length === 0 && (
              <p className="jp-Jobs-muted">
                {isLive(job)
                  ? trans.__(
                      'They are measured from the first second of running.'
                    )
                  : trans.__('This job ended before they were first measured.')}
              </p>
            )}
            <div className="jp-Jobs-charts">
              {usage.map(chart => {
                const looks = resources[chart.name];
                return (
                  looks && <Chart key={chart.name} chart={chart} {...looks} />
                );
              })}
            </div>
          </section>
        </>
      )}
    </Loaded>
  );
}

interface IChartProps {
  chart: IChart;
  title: string;
  format: (value: number) => string;
  leastTop?: number;
}

function Chart({ chart, title, format, leastTop }: IChartProps) {
  const { trans } = useJobsContext();
  const { axis, lines } = chart;
  const host = React.useRef<HTMLDivElement>(null);
  const [plot, setPlot] = React.useState<Plot | null>(null);
  const [isLogarithmic, setLogarithmic] = React.useState(false);
  const attempts = lines.map(line => line.attempt).join();

  React.useEffect(() => {
    const axisLabel = {
      time: trans.__('Time'),
      step: trans.__('Step'),
      count: trans.__('Report')
    }[axis];
    const lineLabels = attempts
      .split(',')
      .map(number =>
        attempts === '1' ? trans.__('Value') : trans.__('Attempt %1', number)
      );
    const made = import('./plot').then(({ Plot }) => {
      const options = {
        axis,
        axisLabel,
        lineLabels,
        format,
        isLogarithmic,
        isSize: format === formatSize,
        leastTop
      };
      const fresh = host.current && new Plot(host.current, options);
      setPlot(fresh);
      return fresh;
    });
    return () => {
      setPlot(null);
      void made.then(old => old?.dispose());
    };
  }, [attempts, axis, format, isLogarithmic, leastTop, trans]);
  React.useEffect(() => plot?.show(lines), [lines, plot]);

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
    <figure className="jp-Jobs-chart" aria-label={title}>
      <figcaption>
        <span className="jp-Jobs-name" title={title}>
          {title}
        </span>
        <strong title={trans.__('The latest value')}>
          {shown(values.at(-1) ?? null)}
        </strong>
        <span className="jp-Jobs-muted" title={range}>
          {range}
        </span>
        {leastTop === undefined && (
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
