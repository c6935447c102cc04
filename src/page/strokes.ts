/** Each can be seen on a light ground and on a dark one. */
const COLOURS = [
  '#2196f3',
  '#f57c00',
  '#43a047',
  '#ab47bc',
  '#00acc1',
  '#e53935',
  '#a1887f',
  '#f06292',
  '#9e9d24',
  '#7986cb'
];
const DASHES = [[], [7, 3], [2, 2], [7, 2, 2, 2], [3, 6]];

/** Fifty numbers in a row all differ. */
export function strokeOf(look: number): { stroke?: string; dash?: number[] } {
  return {
    stroke: COLOURS[look % COLOURS.length],
    dash: DASHES[Math.floor(look / COLOURS.length) % DASHES.length]
  };
}
