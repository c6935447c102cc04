import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import React from 'react';

import type { IInstance, IJob } from '../api';
import { messageOf } from '../client';
import type { IJobsContext } from '../context';
import { formatResources } from '../format';
import { JobsWidget, useJobsContext } from './context';

export type Fields<T> = (
  values: T,
  change: (changes: Partial<T>) => void
) => React.ReactNode;

/** Asks until `submit` takes the values, so a refusal costs no typing. */
export async function showForm<T>(
  context: IJobsContext,
  options: {
    title: string;
    verb: string;
    isDestructive?: boolean;
    initial: T;
    fields: Fields<T>;
    /** Shown while `submit` runs, if that takes a while. */
    busy?: string;
    submit: (values: T) => Promise<void>;
  }
): Promise<void> {
  let values = options.initial;
  let error = '';
  const keep = (changed: T) => (values = changed);
  do {
    const button = options.isDestructive ? Dialog.warnButton : Dialog.okButton;
    const form = { initial: values, fields: options.fields, error, keep };
    const answer = await showDialog({
      title: options.title,
      body: new JobsWidget(context, <Form {...form} />),
      buttons: [Dialog.cancelButton(), button({ label: options.verb })]
    });
    if (!answer.button.accept) {
      return;
    }
    const toast =
      options.busy &&
      Notification.emit(options.busy, 'in-progress', { autoClose: false });
    error = await options.submit(values).then(() => '', messageOf);
    if (toast) {
      Notification.dismiss(toast);
    }
  } while (error);
}

/** A notification would cut them short. A job's own stand above its log. */
export async function showNotices(
  title: string,
  all: string[],
  job?: IJob | null
): Promise<void> {
  const notices = all.filter(notice => !job?.notices.includes(notice));
  if (notices.length > 0) {
    const body = (
      <div className="jp-Jobs-form jp-Jobs-lines">{notices.join('\n')}</div>
    );
    await showDialog({ title, body, buttons: [Dialog.okButton()] });
  }
}

function Form<T>(props: {
  initial: T;
  fields: Fields<T>;
  error: string;
  keep: (values: T) => void;
}) {
  const [values, setValues] = React.useState(props.initial);
  const node = React.useRef<HTMLDivElement>(null);
  // The dialog has looked for something to focus before this was drawn.
  React.useEffect(() => {
    node.current?.querySelector<HTMLElement>('select, input')?.focus();
  }, []);
  return (
    <div ref={node} className="jp-Jobs-form">
      {props.error && (
        <p className="jp-Jobs-alert jp-mod-refused" role="alert">
          {props.error}
        </p>
      )}
      {props.fields(values, changes => {
        props.keep({ ...values, ...changes });
        setValues({ ...values, ...changes });
      })}
    </div>
  );
}

export function Field(props: {
  label: string;
  hint?: string;
  children: React.ReactNode;
}): React.JSX.Element {
  return (
    <div className="jp-Jobs-field">
      <label>
        <span>{props.label}</span>
        {props.children}
      </label>
      {props.hint && <small>{props.hint}</small>}
    </div>
  );
}

/** The empty value stands for `unnamed`. */
export function InstanceField(props: {
  instances: readonly IInstance[];
  unnamed: string;
  value: string;
  onChange: (instance: string) => void;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { instances, value } = props;
  const describe = (instance: IInstance) => {
    const price = instance.price_per_hour;
    return [
      instance.name,
      formatResources(instance, trans),
      price !== null && trans.__('%1 an hour', price.toFixed(2))
    ]
      .filter(Boolean)
      .join(' · ');
  };
  return (
    <Field label={trans.__('Instance')}>
      <select value={value} onChange={e => props.onChange(e.target.value)}>
        <option value="">{props.unnamed}</option>
        {value && !instances.some(({ name }) => name === value) && (
          <option>{value}</option>
        )}
        {[...new Set(instances.map(({ backend }) => backend))].map(name => (
          <optgroup key={name} label={name}>
            {instances
              .filter(({ backend }) => backend === name)
              .map(instance => (
                <option key={instance.name} value={instance.name}>
                  {describe(instance)}
                </option>
              ))}
          </optgroup>
        ))}
      </select>
    </Field>
  );
}

/** The server reads the text, as it would that of `--timeout`. */
export function TimeLimitField(props: {
  placeholder: string;
  value: string;
  onChange: (timeout: string) => void;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  return (
    <Field
      label={trans.__('Time limit')}
      hint={trans.__('Such as 45m, 2h or 1h30m.')}
    >
      <input
        type="text"
        placeholder={props.placeholder}
        value={props.value}
        onChange={event => props.onChange(event.target.value)}
      />
    </Field>
  );
}
