import { PageConfig } from '@jupyterlab/coreutils';

/** Jobs know files by absolute paths, and JupyterLab from the server's root. */
function root(): string | null {
  const folder = PageConfig.getOption('jupyterlabJobsRoot');
  return folder ? folder.replace(/\/?$/, '/') : null;
}

export function absolutePath(path: string): string {
  return `${root() ?? ''}${path}`;
}

/** Null if the file browser cannot reach it. */
export function browserPath(absolute: string | null): string | null {
  const start = root();
  return start && absolute && `${absolute}/`.startsWith(start)
    ? absolute.slice(start.length)
    : null;
}
