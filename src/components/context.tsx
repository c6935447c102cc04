import type { TranslationBundle } from '@jupyterlab/translation';
import { ReactWidget } from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import React from 'react';

import type { IJob, IJobsModel } from '../tokens';

/** What every widget and component needs. */
export interface IJobsContext {
  readonly commands: CommandRegistry;
  readonly model: IJobsModel;
  readonly trans: TranslationBundle;
}

const JobsContext = React.createContext<IJobsContext | null>(null);

/** A widget whose components can use the hooks below. */
export class JobsWidget extends ReactWidget {
  constructor(private readonly _context: IJobsContext) {
    super();
  }

  setContent(content: React.ReactNode): void {
    this._content = content;
    this.update();
  }

  protected render(): React.JSX.Element {
    return (
      <JobsContext.Provider value={this._context}>
        {this._content}
      </JobsContext.Provider>
    );
  }

  private _content: React.ReactNode = null;
}

export function useJobsContext(): IJobsContext {
  const context = React.useContext(JobsContext);
  if (!context) {
    throw new Error('This component must be inside a JobsWidget.');
  }
  return context;
}

/** A value of the model; the component renders again when it changes. */
export function useModel<T>(select: (model: IJobsModel) => T): T {
  const { model } = useJobsContext();
  const subscribe = React.useCallback(
    (onChange: () => void) => {
      model.changed.connect(onChange);
      return () => void model.changed.disconnect(onChange);
    },
    [model]
  );
  return React.useSyncExternalStore(subscribe, () => select(model));
}

/** The live job; null if there is none; undefined until that is known. */
export function useJob(id: string): IJob | null | undefined {
  const { model } = useJobsContext();
  const job = useModel(() => model.get(id));
  const status = useModel(() => model.connectionStatus);
  React.useEffect(() => {
    if (status === 'connecting') {
      model.connect();
    } else if (status === 'connected' && job === undefined) {
      model.lookUp(id).catch(console.warn);
    }
  }, [id, job, model, status]);
  return job;
}
