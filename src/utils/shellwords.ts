/** Splits and quotes words as a POSIX shell and the magic's line do. */

/** Quote a word if it has special characters. */
export function quote(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word)
    ? word
    : `'${word.replaceAll("'", String.raw`'"'"'`)}'`;
}

export function unquote(word: string): string {
  return word.replace(
    /'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)/g,
    (_, single?: string, double?: string, escaped?: string) =>
      single ?? double?.replace(/\\(["\\])/g, '$1') ?? escaped ?? ''
  );
}

/**
 * Split a line into words, which keep their quotes. A comment is one last word.
 */
export function split(line: string): string[] {
  return line.match(/#.*|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+/g) ?? [];
}
