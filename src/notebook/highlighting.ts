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
 * Python's grammar takes the magic's line for code, so an odd bracket or quote
 * in it, or a last `*`, would spoil the lines below. This shows it a comment.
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
    const disguised: Input = {
      length: input.length,
      lineChunks: input.lineChunks,
      chunk: from => masked(input.chunk(from), from),
      read: (from, to) => masked(input.read(from, to), from)
    };
    return this._inner.createParse(disguised, fragments, ranges);
  }
}

const maskedForms = new WeakMap<Language, Language>();

function maskedForm(inner: Language): Language {
  const form =
    maskedForms.get(inner) ??
    new Language(inner.data, new MaskingParser(inner.parser), [], inner.name);
  maskedForms.set(inner, form);
  return form;
}

function hasMagic(doc: Text): boolean {
  return magicRange(doc.sliceString(0, HEAD_LENGTH)) !== null;
}

/** Takes the place of an editor's Python while its first line is the magic. */
export function highlightingUnderMagic(): Extension {
  const slot = new Compartment();
  let inner: Language | null = null;
  return [
    Prec.highest(slot.of([])),
    EditorState.transactionExtender.of(transaction => {
      const isWanted = hasMagic(transaction.newDoc);
      if (isWanted === (inner !== null)) {
        return null;
      }
      // A cell's language comes late, by a transaction of its own.
      const current = isWanted ? transaction.state.facet(language) : null;
      if (isWanted && current?.name !== 'python') {
        return null;
      }
      inner = current;
      return { effects: slot.reconfigure(inner ? maskedForm(inner) : []) };
    })
  ];
}
