/** Dialogs with forms, and the fields that several of them have. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import React from 'react';

import type { IInstance, IJob } from '../api';
import { messageOf } from '../api/client';
import type { IJobsContext } from '../context';
import { formatResources } from '../utils/format';
import { JobsWidget, useJobsContext } from './context';

/** Renders the fields of a form from its values. */
export type Fields<T> = (
  values: T,
  change: (changes: Partial<T>) => void
) => React.ReactNode;

/**
 * Show a form in a dialog. If `submit` rejects, show it again with the error
 * and with the values that the user entered.
 */
export async function showForm<T>(
  context: IJobsContext,
  options: {
    title: string;
    acceptLabel: string;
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
  const onChange = (changed: T) => (values = changed);
  do {
    const button = options.isDestructive ? Dialog.warnButton : Dialog.okButton;
    const form = { initial: values, fields: options.fields, error, onChange };
    const answer = await showDialog({
      title: options.title,
      body: new JobsWidget(context, <Form {...form} />),
      buttons: [Dialog.cancelButton(), button({ label: options.acceptLabel })]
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

/**
 * Show notices in a dialog, since a notification would truncate them. Those
 * that the job's summary shows already are left out.
 */
export async function showNotices(
  title: string,
  all: readonly string[],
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
  onChange: (values: T) => void;
}) {
  const [values, setValues] = React.useState(props.initial);
  const node = React.useRef<HTMLDivElement>(null);
  // The dialog tries to focus a field before React has rendered any.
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
        props.onChange({ ...values, ...changes });
        setValues({ ...values, ...changes });
      })}
    </div>
  );
}

/** An input with its label and an optional hint. */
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

/**
 * A choice of instance, grouped by backend. The empty value shows `emptyLabel`.
 */
export function InstanceField(props: {
  instances: readonly IInstance[];
  emptyLabel: string;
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
        <option value="">{props.emptyLabel}</option>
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

/**
 * A text field for a duration, which the server parses as it does `--timeout`.
 */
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
