/** Turns ANSI colours and text attributes into CSS. */

const ATTRIBUTES: Record<number, [end: number, css: string] | undefined> = {
  1: [22, 'font-weight:bold'],
  2: [22, 'color:var(--jp-content-font-color2)'],
  3: [23, 'font-style:italic'],
  4: [24, 'text-decoration:underline'],
  7: [27, 'background:var(--jp-layout-color2)'],
  9: [29, 'text-decoration:line-through']
};

const FOREGROUND_END = 39;
const BACKGROUND_END = 49;

/**
 * The eight basic colours. Black and white use the theme's text colour instead.
 */
const NAMED = [
  null,
  '#e75c58',
  '#00a250',
  '#ddb62b',
  '#208ffb',
  '#d160c4',
  '#60c6c8',
  null
];

/** The colours and attributes that a stream's SGR sequences have set so far. */
export class TextStyle {
  /** @param _base - The CSS that applies unless the stream overrides it. */
  constructor(private readonly _base: string) {
    this.css = _base;
  }

  /**
   * The current style. Only numbers from the log reach it, so it cannot inject
   * CSS.
   */
  css: string;

  apply(parameters: string): void {
    const queue = parameters.split(';');
    for (let next = queue.shift(); next !== undefined; next = queue.shift()) {
      const [code = 0, ...rest] = next.split(':').map(Number);
      if ([38, 48, 58].includes(code) && rest.length === 0) {
        // An index into the palette follows, or red, green and blue.
        rest.push(...queue.splice(0, queue[0] === '5' ? 2 : 4).map(Number));
      }
      const effect = ATTRIBUTES[code] ?? colourOf(code, rest);
      if (code === 0) {
        this._active.clear();
      } else if (effect) {
        this._active.set(...effect);
      } else {
        this._active.delete(code);
      }
    }
    this.css = [this._base, ...this._active.values()].filter(Boolean).join(';');
  }

  /** The CSS rules that apply now, each keyed by the SGR code that ends it. */
  private readonly _active = new Map<number, string>();
}

function colourOf(code: number, rest: number[]): [number, string] | undefined {
  const digit = code % 10;
  const isText = [30, 90].includes(code - digit);
  if (digit === 9 || !(isText || [40, 100].includes(code - digit))) {
    return undefined;
  }
  const [mode, index = 0] = rest;
  const colour =
    digit < 8
      ? NAMED[digit]
      : mode === 5
        ? fromPalette(index)
        : rgb(rest.slice(-3));
  if (!isText) {
    const tint = `color-mix(in srgb,${colour ?? 'gray'} 25%,transparent)`;
    return [BACKGROUND_END, `background:${tint}`];
  }
  // Keep the hue, and use a lightness that is readable on the current theme.
  const readable = `oklch(from ${colour ?? ''} var(--jp-jobs-ansi-lightness) c h)`;
  const muted = code === 90 ? 'color:var(--jp-content-font-color2)' : '';
  return [FOREGROUND_END, colour ? `color:${colour};color:${readable}` : muted];
}

function fromPalette(index: number): string | null | undefined {
  if (index < 16) {
    return NAMED[index % 8];
  }
  if (index >= 232) {
    return rgb(Array<number>(3).fill(8 + 10 * (index - 232)));
  }
  const levels = [36, 6, 1].map(size => Math.floor((index - 16) / size) % 6);
  return rgb(levels.map(level => level && 55 + 40 * level));
}

function rgb(levels: number[]): string {
  return `rgb(${levels.map(level => Math.min(255, level || 0)).join(',')})`;
}
