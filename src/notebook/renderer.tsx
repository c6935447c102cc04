import type { IRenderMime } from '@jupyterlab/rendermime';
import React from 'react';

import { JobCard } from './card';
import { JobsWidget } from '../components/context';
import { isJobId } from '../job';

export const JOB_MIME_TYPE = 'application/vnd.jupyterlab-jobs.job+json';

/** Renders `{id, name, detached}`, which anyone may have put in a notebook. */
export class RenderedJob extends JobsWidget implements IRenderMime.IRenderer {
  renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    const saved = Object(data[JOB_MIME_TYPE]) as Record<string, unknown>;
    const { id, name, detached } = saved;
    this.setContent(
      isJobId(id) ? (
        <JobCard
          id={id}
          savedName={typeof name === 'string' ? name : ''}
          isDetached={detached === true}
        />
      ) : (
        <div className="jp-Jobs-card jp-mod-unknown">
          {this.context.trans.__('This output names no valid job.')}
        </div>
      )
    );
    return Promise.resolve();
  }
}
