/* eslint-disable no-control-regex -- control characters are this file's subject */

/** Parses the terminal control sequences in a job's output. */

import type { LogLines } from './lines';
import { TextStyle } from './style';

const TOKEN = new RegExp(
  [
    /(?<text>[^\x00-\x08\x0a-\x1f\x7f-\x9f]+)/,
    /\x1b\[(?<parameters>[\d:;]{0,256})(?<command>[@-~])/,
    // Any other sequence: private modes, then titles and links, then the rest.
    /\x1b\[[ -?]{0,256}[@-~]/,
    /\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)/,
    /\x1b[ -/]{0,4}[0-~]/,
    /[^]/
  ]
    .map(pattern => pattern.source)
    .join('|'),
  'g'
);

const UNFINISHED_SEQUENCE =
  /\x1b(?:\[[ -?]{0,256}|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]{0,4})$/;

/**
 * Turns the bytes of one stream into edits of a log's lines.
 *
 * It knows colours and what progress bars use, and drops every other control,
 * so a log cannot set a title, make a link, or reach the clipboard.
 */
export class StreamParser {
  constructor(
    private readonly _lines: LogLines,
    baseStyle: string
  ) {
    this._style = new TextStyle(baseStyle);
  }

  feed(bytes: Uint8Array): void {
    const input =
      this._unfinished + this._decoder.decode(bytes, { stream: true });
    const cut = UNFINISHED_SEQUENCE.exec(input)?.index ?? input.length;
    this._unfinished = input.slice(cut);
    for (const match of input.slice(0, cut).matchAll(TOKEN)) {
      const { text, parameters, command } = match.groups ?? {};
      if (text) {
        this._lines.write(text, this._style.css);
      } else if (command) {
        this._onSequence(command, parameters ?? '');
      } else {
        this._onControl(match[0]);
      }
    }
  }

  private _onControl(control: string): void {
    switch (control) {
      case '\n':
        this._lines.lineFeed();
        break;
      case '\r':
        this._lines.carriageReturn();
        break;
      case '\b':
        this._lines.backspace();
        break;
    }
  }

  private _onSequence(command: string, parameters: string): void {
    const lines = this._lines;
    const amount = parseInt(parameters, 10) || 0;
    switch (command) {
      case 'm':
        this._style.apply(parameters);
        break;
      case 'A':
      case 'F':
        lines.moveBy(-(amount || 1));
        lines.carriageReturn();
        break;
      case 'B':
      case 'E':
        lines.moveBy(amount || 1);
        lines.carriageReturn();
        break;
      case 'G':
        if (amount <= 1) {
          lines.carriageReturn();
        }
        break;
      case 'J':
        if (amount === 0) {
          lines.eraseToLogEnd();
        }
        break;
      case 'K':
        if (amount === 0) {
          lines.eraseToLineEnd();
        } else {
          lines.eraseLine();
        }
        break;
    }
  }

  private readonly _decoder = new TextDecoder();
  private readonly _style: TextStyle;
  private _unfinished = '';
}
