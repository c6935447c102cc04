/** Draws line charts with uPlot. This module is loaded on first use. */

import UPlot from 'uplot';
import 'uplot/dist/uPlot.min.css';

import type { IChart } from '../api';
import { strokeOf } from './strokes';

const HEIGHT = 170;
const OVERLAY_HEIGHT = 240;
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, power) => 2 ** power);

/** uPlot has this enum only as a type. */
const LOGARITHMIC: object = { distr: 3 };

export interface ISeries {
  readonly label: string;
  /** Chooses the colour and the dashes. */
  readonly styleIndex: number;
}

export interface IPlotOptions {
  readonly axis: IChart['axis'];
  readonly axisLabel: string;
  readonly series: readonly ISeries[];
  /** For a sweep: highlight and name the line nearest to the pointer. */
  readonly isOverlay: boolean;
  readonly format: (value: number) => string;
  readonly isLogarithmic: boolean;
  readonly isSize: boolean;
  /** If set, the y axis runs from zero to at least this value. */
  readonly minAxisTop?: number;
}

/** A line chart that follows the theme's colours and its host's width. */
export class Plot {
  constructor(
    host: HTMLElement,
    private readonly _options: IPlotOptions
  ) {
    const { axis, format, isLogarithmic, isOverlay, minAxisTop, series } =
      _options;
    const themed = (name: string) => () =>
      getComputedStyle(host).getPropertyValue(name);
    const lines = { stroke: themed('--jp-border-color2'), width: 1 };
    const axisStyle = {
      stroke: themed('--jp-ui-font-color2'),
      font: `11px ${themed('--jp-ui-font-family')()}`,
      grid: lines,
      ticks: { ...lines, size: 4 }
    };
    const range: UPlot.Scale.Range | undefined =
      minAxisTop === undefined
        ? undefined
        : (_, __, max) => [0, Math.max(minAxisTop, 1.1 * max)];
    const shown = (value: number | null | undefined) =>
      typeof value === 'number' ? format(value) : '';
    this._plot = new UPlot(
      {
        width: host.clientWidth,
        height: this._height,
        padding: [8, 16, 0, 0],
        cursor: { y: false, ...(isOverlay && { focus: { prox: 30 } }) },
        focus: { alpha: 0.15 },
        hooks: { setSeries: [markInLegend] },
        scales: {
          x: { time: axis === 'time' },
          y: { ...(isLogarithmic && LOGARITHMIC), ...(range && { range }) }
        },
        axes: [
          {
            ...axisStyle,
            size: 24,
            space: axis === 'time' ? 80 : 50,
            ...(axis === 'time' && {
              values: (_, times) => times.map(formatClock)
            })
          },
          {
            ...axisStyle,
            ...(_options.isSize && { incrs: POWERS_OF_TWO }),
            size: 62,
            values: (_, values) => values.map(shown)
          }
        ],
        series: [
          {
            label: _options.axisLabel,
            ...(axis === 'time' && {
              value: (_, time: number | null) =>
                time === null ? '' : formatClock(time)
            })
          },
          ...series.map(({ label, styleIndex }) => ({
            label,
            ...strokeOf(styleIndex),
            width: 1.5,
            // Among many lines, close points would hide the dashes.
            points: { size: 4, ...(isOverlay && { space: 40 }) },
            value: (_: UPlot, value: number | null) => shown(value)
          }))
        ]
      },
      [[], ...series.map(() => [])],
      host
    );
    this._resizes = new ResizeObserver(() => {
      if (host.clientWidth > 0) {
        this._plot.setSize({ width: host.clientWidth, height: this._height });
      }
    });
    this._resizes.observe(host);
    // JupyterLab sets this attribute once a new theme's colours apply.
    this._themes.observe(document.body, {
      attributeFilter: ['data-jp-theme-name']
    });
  }

  dispose(): void {
    this._resizes.disconnect();
    this._themes.disconnect();
    this._plot.destroy();
  }

  /** Fade all lines but this one; with -1, none. */
  focus(line: number): void {
    this._plot.setSeries(line < 0 ? null : line + 1, { focus: true });
    markInLegend(this._plot, line < 0 ? null : line + 1);
  }

  show(lines: IChart['lines']): void {
    if (lines.length !== this._options.series.length) {
      return; // The series have changed, and this plot is about to be replaced.
    }
    const fits = (y: number | null) =>
      !this._options.isLogarithmic || (y ?? 0) > 0;
    const tables = lines.map(({ x, y }): UPlot.AlignedData => [
      [...x],
      y.map(value => (fits(value) ? value : null))
    ]);
    const [steps] = this._plot.data;
    const { min = null, max = null } = this._plot.scales.x ?? {};
    const isZoomed =
      min !== null &&
      max !== null &&
      (min > (steps[0] ?? min) || max < (steps[steps.length - 1] ?? max));
    this._plot.setData(UPlot.join(tables), !isZoomed);
    if (isZoomed) {
      this._plot.setScale('x', { min, max });
    }
  }

  private get _height(): number {
    return this._options.isOverlay ? OVERLAY_HEIGHT : HEIGHT;
  }

  private readonly _plot: UPlot;
  private readonly _resizes: ResizeObserver;
  private readonly _themes = new MutationObserver(() =>
    this._plot.redraw(false, true)
  );
}

function markInLegend({ root }: UPlot, series: number | null): void {
  root
    .querySelectorAll('.u-series')
    .forEach((row, at) =>
      row.classList.toggle('jp-mod-focused', at === series)
    );
}

function formatClock(seconds: number): string {
  return new Date(seconds * 1000).toLocaleTimeString(undefined, {
    hour12: false
  });
}
