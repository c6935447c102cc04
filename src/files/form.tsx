/** The fields of the “Run as Job” dialog for a file. */

import React from 'react';

import type { IInstance } from '../api';
import { useJobsContext } from '../components/context';
import { Field, InstanceField, TimeLimitField } from '../components/form';

export type FileKind = 'script' | 'notebook' | 'job file';

export interface IRunValues {
  arguments: string;
  kernel: string;
  instance: string;
  timeout: string;
  when: string;
  at: string;
  cron: string;
}

export function RunFields(props: {
  kind: FileKind;
  instances: readonly IInstance[];
  /** The name and the title of each Python kernel that there is to choose. */
  kernels: readonly (readonly [string, string])[];
  values: IRunValues;
  change: (changes: Partial<IRunValues>) => void;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { kind, values, change } = props;
  const bound = (key: keyof IRunValues) => ({
    value: values[key],
    onChange: (event: { target: { value: string } }) =>
      change({ [key]: event.target.value })
  });
  const unset =
    kind === 'job file' ? trans.__('As the file says') : trans.__('Default');
  return (
    <>
      <InstanceField
        instances={props.instances}
        emptyLabel={unset}
        value={values.instance}
        onChange={instance => change({ instance })}
      />
      <TimeLimitField
        placeholder={unset}
        value={values.timeout}
        onChange={timeout => change({ timeout })}
      />
      {kind !== 'job file' && (
        <Field
          label={
            kind === 'script' ? trans.__('Arguments') : trans.__('Parameters')
          }
        >
          <input
            type="text"
            placeholder={
              kind === 'script' ? '--epochs 10' : 'lr=0.01 epochs=10'
            }
            {...bound('arguments')}
          />
        </Field>
      )}
      {props.kernels.length > 1 && (
        <Field label={trans.__('Python')}>
          <select {...bound('kernel')}>
            {props.kernels.map(([name, title]) => (
              <option key={name} value={name}>
                {title}
              </option>
            ))}
          </select>
        </Field>
      )}
      <Field label={trans.__('Start')}>
        <select {...bound('when')}>
          <option value="now">{trans.__('Now')}</option>
          <option value="at">{trans.__('Later')}</option>
          <option value="cron">{trans.__('On a schedule')}</option>
        </select>
      </Field>
      {values.when === 'at' && (
        <Field label={trans.__('Time')}>
          <input type="datetime-local" {...bound('at')} />
        </Field>
      )}
      {values.when === 'cron' && (
        <Field
          label={trans.__('Schedule')}
          hint={trans.__(
            'Minute, hour, day, month and weekday: “0 3 * * *” is every night at 3:00.'
          )}
        >
          <input type="text" {...bound('cron')} />
        </Field>
      )}
    </>
  );
}
