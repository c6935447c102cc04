import { type IThemeManager, MainAreaWidget } from '@jupyterlab/apputils';
import React from 'react';

import { ConnectionAlert } from '../components/connection';
import type { IJobsContext } from '../components/context';
import { JobSummary } from '../components/summary';
import { jobsIcon } from '../icons';
import { CommandIDs, type IJobsModel } from '../tokens';
import { JobDetails } from './details';

/** One job's summary and log, in the main area. */
export class JobPage extends MainAreaWidget<JobDetails> {
  constructor(
    context: IJobsContext,
    themes: IThemeManager | null,
    readonly jobId: string
  ) {
    super({ content: new JobDetails(context, themes) });
    this.id = `jp-Jobs-page-${jobId}`;
    this.content.title.icon = jobsIcon;
    this.content.title.caption = context.trans.__('Job %1', jobId);
    this.content.setJob(
      jobId,
      <>
        <ConnectionAlert />
        <JobSummary id={jobId} linkCommand={CommandIDs.openLog} />
      </>
    );

    context.model.changed.connect(this._updateLabel, this);
    this._updateLabel(context.model);
  }

  private _updateLabel(model: IJobsModel): void {
    this.content.title.label = model.get(this.jobId)?.name ?? this.jobId;
  }
}
