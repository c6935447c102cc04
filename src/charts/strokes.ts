/** The colours and dash patterns of chart lines. */

/** Each is visible on both light and dark backgrounds. */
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

/** The style of a line. Any 50 consecutive indices give different styles. */
export function strokeOf(styleIndex: number): {
  stroke?: string;
  dash?: number[];
} {
  return {
    stroke: COLOURS[styleIndex % COLOURS.length],
    dash: DASHES[Math.floor(styleIndex / COLOURS.length) % DASHES.length]
  };
}
