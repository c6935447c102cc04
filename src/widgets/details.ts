import type { IThemeManager } from '@jupyterlab/apputils';
import { Panel } from '@lumino/widgets';
import type React from 'react';

import { type IJobsContext, JobsWidget } from '../components/context';
import { LogView } from './log';

/** A summary of one job above its log. */
export class JobDetails extends Panel {
  constructor(context: IJobsContext, themes: IThemeManager | null) {
    super();
    this.addClass('jp-Jobs-details');
    this._summary = new JobsWidget(context);
    this._summary.addClass('jp-Jobs-summary');
    this._log = new LogView(context, themes);
    this.addWidget(this._summary);
    this.addWidget(this._log);
  }

  setJob(id: string | null, summary: React.ReactNode): void {
    this._summary.setContent(summary);
    this._log.follow(id);
  }

  private readonly _log: LogView;
  private readonly _summary: JobsWidget;
}
