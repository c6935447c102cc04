/** Small components for sentences, notices and links to jobs. */

import React from 'react';

import { useJobsContext } from './context';

/** A translated sentence with an element in place of its `%1`. */
export function Interpolated(props: {
  text: (placeholder: string) => string;
  children: React.ReactNode;
}): React.JSX.Element {
  const placeholder = '\0';
  const [before, after] = props.text(placeholder).split(placeholder);
  return (
    <>
      {before}
      {props.children}
      {after}
    </>
  );
}

/** A link that runs a command on a job. */
export function JobLink(props: {
  id: string;
  command: string;
  /** In place of the id. */
  text?: string;
}): React.JSX.Element {
  const { commands, trans } = useJobsContext();
  const { id, command, text } = props;
  return (
    <button
      className="jp-Jobs-link"
      aria-label={text ? undefined : trans.__('Show job %1', id)}
      onClick={() => void commands.execute(command, { id })}
    >
      {text ?? id}
    </button>
  );
}

/** A message from the service, with text between backticks shown as code. */
export function ServiceMessage({ text }: { text: string }): React.JSX.Element {
  const parts = text.split(/`([^`\n]+)`/);
  return (
    <>
      {parts.map((part, at) => (at % 2 ? <code key={at}>{part}</code> : part))}
    </>
  );
}

/** A message from the service as a paragraph, or nothing if there is none. */
export function Notice({
  text
}: {
  text: string | null;
}): React.JSX.Element | null {
  return text ? (
    <p className="jp-Jobs-notice">
      <ServiceMessage text={text} />
    </p>
  ) : null;
}
