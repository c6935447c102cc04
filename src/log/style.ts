/** For each SGR code that turns an attribute on, the code that turns it off. */
const ATTRIBUTE_ENDS = new Map([
  [1, 22],
  [2, 22],
  [3, 23],
  [4, 24],
  [7, 27],
  [9, 29]
]);

const FOREGROUND_END = 39;
const BACKGROUND_END = 49;

/** Room for the longest colour, `38:2::255:255:255`. */
const MAX_PARAMETER_LENGTH = 20;

/** The colours and attributes that a stream's SGR sequences have set so far. */
export class TextStyle {
  /** @param _base - SGR parameters that hold where the stream sets none. */
  constructor(private readonly _base: string) {}

  /** One sequence that sets the whole style, whatever came before it. */
  get sequence(): string {
    return `\x1b[${[this._base, ...this._active.values()].join(';')}m`;
  }

  apply(parameters: string): void {
    const queue = parameters.split(';');
    for (let next = queue.shift(); next !== undefined; next = queue.shift()) {
      const code = parseInt(next, 10) || 0;
      const parts = [next];
      if (['38', '48', '58'].includes(next)) {
        // An index into the palette follows, or red, green and blue.
        parts.push(...queue.splice(0, queue[0] === '5' ? 2 : 4));
      }
      const end = endOf(code);
      if (code === 0) {
        this._active.clear();
      } else if (end === undefined) {
        this._active.delete(code);
      } else {
        this._active.set(end, parts.join(';').slice(0, MAX_PARAMETER_LENGTH));
      }
    }
  }

  /** Parameters in force, by the code that ends each. */
  private readonly _active = new Map<number, string>();
}

function endOf(code: number): number | undefined {
  if ((code >= 30 && code <= 38) || (code >= 90 && code <= 97)) {
    return FOREGROUND_END;
  }
  if ((code >= 40 && code <= 48) || (code >= 100 && code <= 107)) {
    return BACKGROUND_END;
  }
  return ATTRIBUTE_ENDS.get(code);
}
