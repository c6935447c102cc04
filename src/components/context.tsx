/** Connects React components to the model and the settings. */

import { ReactWidget } from '@jupyterlab/ui-components';
import type { ISignal } from '@lumino/signaling';
import React from 'react';

import type { IJob } from '../api';
import type { IJobsContext } from '../context';
import type { SettingValues } from '../settings';
import type { IJobsModel } from '../tokens';

const JobsContext = React.createContext<IJobsContext | null>(null);
const Visibility = React.createContext(true);

/**
 * A widget that renders React content, which can use the hooks of this module.
 */
export class JobsWidget extends ReactWidget {
  constructor(
    protected readonly context: IJobsContext,
    private _content: React.ReactNode = null
  ) {
    super();
  }

  setContent(content: React.ReactNode): void {
    this._content = content;
    this.update();
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onAfterHide(): void {
    this.update();
  }

  protected render(): React.JSX.Element {
    return (
      <JobsContext.Provider value={this.context}>
        <Visibility.Provider value={this.isVisible}>
          {this._content}
        </Visibility.Provider>
      </JobsContext.Provider>
    );
  }
}

export function useJobsContext(): IJobsContext {
  const context = React.useContext(JobsContext);
  if (!context) {
    throw new Error('This component must be inside a JobsWidget.');
  }
  return context;
}

/** Whether the enclosing widget is visible. */
export function useIsVisible(): boolean {
  return React.useContext(Visibility);
}

/** Read a value, and render again when a signal fires and the value differs. */
export function useSignal<T>(signal: ISignal<unknown, void>, get: () => T): T {
  const subscribe = React.useCallback(
    (onChange: () => void) => {
      signal.connect(onChange);
      return () => void signal.disconnect(onChange);
    },
    [signal]
  );
  return React.useSyncExternalStore(subscribe, get);
}

/** Read a value from the model, and render again when it changes. */
export function useModel<T>(select: (model: IJobsModel) => T): T {
  const { model } = useJobsContext();
  return useSignal(model.changed, () => select(model));
}

export function useSettings(): Readonly<SettingValues> {
  const { settings } = useJobsContext();
  return useSignal(settings.changed, () => settings.values);
}

/**
 * The current state of a job: null if there is none, undefined while loading.
 */
export function useJob(id: string): IJob | null | undefined {
  const { model } = useJobsContext();
  const job = useModel(() => model.get(id));
  const status = useModel(() => model.connectionStatus);
  const [last, setLast] = React.useState(job);
  if (job !== undefined && job !== last) {
    setLast(job);
  }
  React.useEffect(() => model.connect(), [model]);
  React.useEffect(() => {
    if (status === 'connected' && job === undefined) {
      model.lookUp(id).catch(console.warn);
    }
  }, [id, job, model, status]);
  // After reconnecting, the model has to fetch ended jobs again. Keep showing
  // the last state until then.
  return job === undefined && last?.id === id ? last : job;
}

/** A number from 0, and a function that increments it and so renders again. */
export function useCounter(): [number, () => void] {
  return React.useReducer((count: number) => count + 1, 0);
}
