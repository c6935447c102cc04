/** A word that a shell, or the magic's line, reads as it is. */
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

/** The words of a line with their quotes, and a comment as one last word. */
export function split(line: string): string[] {
  return line.match(/#.*|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+/g) ?? [];
}
