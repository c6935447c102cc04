/** Keeps Python's syntax highlighting correct below a `%%remote_job` line. */

import { Language, language } from '@codemirror/language';
import {
  Compartment,
  EditorState,
  type Extension,
  Prec,
  type Text
} from '@codemirror/state';
import {
  type Input,
  Parser,
  type PartialParse,
  type TreeFragment
} from '@lezer/common';

import { magicRange } from './magic';

const HEAD_LENGTH = 4096;

/**
 * Wraps Python's parser, and shows it the magic's line as a comment. Parsed as
 * code, an unbalanced bracket or quote or a final `*` in that line would break
 * the highlighting of the lines below.
 */
class MaskingParser extends Parser {
  constructor(private readonly _inner: Parser) {
    super();
  }

  createParse(
    input: Input,
    fragments: readonly TreeFragment[],
    ranges: readonly { from: number; to: number }[]
  ): PartialParse {
    const at =
      magicRange(input.read(0, Math.min(input.length, HEAD_LENGTH)))?.from ??
      -1;
    const masked = (text: string, from: number) =>
      from <= at && at < from + text.length
        ? `${text.slice(0, at - from)}#${text.slice(at - from + 1)}`
        : text;
    const maskedInput: Input = {
      length: input.length,
      lineChunks: input.lineChunks,
      chunk: from => masked(input.chunk(from), from),
      read: (from, to) => masked(input.read(from, to), from)
    };
    return this._inner.createParse(maskedInput, fragments, ranges);
  }
}

const maskedLanguages = new WeakMap<Language, Language>();

function maskedLanguage(inner: Language): Language {
  const form =
    maskedLanguages.get(inner) ??
    new Language(inner.data, new MaskingParser(inner.parser), [], inner.name);
  maskedLanguages.set(inner, form);
  return form;
}

function hasMagic(doc: Text): boolean {
  return magicRange(doc.sliceString(0, HEAD_LENGTH)) !== null;
}

/**
 * An editor extension that uses the masking parser while the cell has the
 * magic.
 */
export function magicHighlighting(): Extension {
  const slot = new Compartment();
  let inner: Language | null = null;
  return [
    Prec.highest(slot.of([])),
    EditorState.transactionExtender.of(transaction => {
      const isWanted = hasMagic(transaction.newDoc);
      if (isWanted === (inner !== null)) {
        return null;
      }
      // The cell's language is set later, in a transaction of its own.
      const current = isWanted ? transaction.state.facet(language) : null;
      if (isWanted && current?.name !== 'python') {
        return null;
      }
      inner = current;
      return { effects: slot.reconfigure(inner ? maskedLanguage(inner) : []) };
    })
  ];
}
