import { expect, test } from '@playwright/test';

import { type ILine, LogLines, textOf } from '../../src/log/lines';
import { StreamParser } from '../../src/log/parser';

/** What is drawn, which must not depend on how bytes arrive. */
function render(log: string): ILine[] {
  const bytes = new TextEncoder().encode(log);
  const [whole = [], byByte] = [bytes.length, 1].map(size => {
    const lines = new LogLines();
    const parser = new StreamParser(lines, '');
    for (let at = 0; at < bytes.length; at += size) {
      parser.feed(bytes.subarray(at, at + size));
    }
    return lines.from(0);
  });
  expect(byByte).toEqual(whole);
  return whole;
}

const CASES: [name: string, log: string, lines: string[]][] = [
  ['both line ends', 'a\nb\r\nc\r\r\nd', ['a', 'b', 'c', 'd']],
  ['wide characters', 'é 漢 🙂', ['é 漢 🙂']],
  ['a bar drawn after a return', '\r10%\r100%\ndone', ['100%', 'done']],
  ['a bar drawn before a return', 'loading\rok\r', ['ok']],
  ['nested bars', '\ra1\n\rb1\x1b[A\ra2\n\rb2\x1b[A', ['a2', 'b2']],
  ['erased lines', 'a\nb\nc\r\x1b[2K\x1b[1A\x1b[2KB', ['a', 'B', '']],
  ['a spinner', 'wait |\b/\b-\bok', ['wait ok']],
  ['clearing the screen', 'kept\n\x1b[2J\x1b[H\x1bcnext', ['kept', 'next']],
  ['a title', '\x1b]0;title\x07text', ['text']],
  ['a link', '\x1b]8;;http://localhost\x1b\\text\x1b]8;;\x1b\\', ['text']],
  ['modes and reports', '\x1b[?1049h\x1b[?1000h\x1b[6n\x07text', ['text']],
  ['a sequence that never ends', '\x1b]0;oops\ntext', ['0;oops', 'text']]
];

for (const [name, log, lines] of CASES) {
  test(`the log's lines survive ${name}`, () => {
    expect(render(log).map(textOf)).toEqual(lines);
  });
}

test('a colour lasts across lines and redrawing until it is ended', () => {
  const lines = render('\x1b[1;38;5;28ma\nb\rc\x1b[39md\x1b[me');
  const green = expect.stringContaining('bold;color:rgb(0,135,0)');
  expect(lines.map(line => line.spans)).toEqual([
    [{ text: 'a', style: green }],
    [
      { text: 'c', style: green },
      { text: 'd', style: 'font-weight:bold' },
      { text: 'e', style: '' }
    ]
  ]);
});

test('the lines held are bounded, however they are broken', () => {
  for (const piece of ['short\n', 'no line end ', '\x1b[31ma\x1b[32mb']) {
    const lines = new LogLines();
    const log = `${piece.repeat(400_000)}last`;
    new StreamParser(lines, '').feed(new TextEncoder().encode(log));
    lines.trim(Infinity);
    const held = lines.from(lines.start).map(textOf).join('');
    expect(lines.start).toBeGreaterThan(0);
    expect(held.length).toBeLessThan(2_100_000);
    expect(held.endsWith('last')).toBe(true);
  }
});

test('a print and a progress bar spare each other, in any order', () => {
  const orders = [
    ['\r10%', 'text\n', '\r   \r\r20%'],
    ['\r10%\r   \r', 'text\n', '\r20%'],
    ['\r10%\r   \r', 'text', '\r20%']
  ];
  for (const turns of orders) {
    const lines = new LogLines();
    for (const turn of turns) {
      lines.switchStream();
      new StreamParser(lines, '').feed(new TextEncoder().encode(turn));
    }
    expect(lines.from(0).map(textOf)).toEqual(['text', '20%']);
  }
});
