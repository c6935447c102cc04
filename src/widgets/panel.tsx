import type { IThemeManager } from '@jupyterlab/apputils';
import type { ITranslator } from '@jupyterlab/translation';
import { SidePanel } from '@jupyterlab/ui-components';
import type { Message } from '@lumino/messaging';
import { AccordionPanel } from '@lumino/widgets';
import React from 'react';

import { type IJobsContext, JobsWidget } from '../components/context';
import { JobList } from '../components/list';
import { JobSummary } from '../components/summary';
import { jobsIcon } from '../icons';
import { newestFirst } from '../job';
import { CommandIDs, type IJob } from '../tokens';
import { JobDetails } from './details';

/** The list of jobs, above the details of the selected one. */
export class JobsPanel extends SidePanel {
  constructor(
    private readonly _context: IJobsContext,
    themes: IThemeManager | null,
    translator: ITranslator
  ) {
    super({ translator });
    const { model, trans } = _context;
    this.id = 'jp-Jobs-panel';
    this.title.icon = jobsIcon;
    this.title.caption = trans.__('Jobs');
    this.content.node.setAttribute('aria-label', trans.__('Jobs panel'));

    this._list = new JobsWidget(_context);
    this._list.addClass('jp-Jobs-listSection');
    this._list.title.label = trans.__('Jobs');
    this._details = new JobDetails(_context, themes);
    this._details.title.label = trans.__('Details and Log');
    this.addWidget(this._list);
    this.addWidget(this._details);
    this._accordion?.setRelativeSizes([2, 3]);

    model.changed.connect(this._onModelChanged, this);
    this._select(null);
  }

  /** Select a job, and make sure that its details are not collapsed. */
  reveal(id: string): void {
    this._choose(id);
    this._accordion?.expand(this.widgets.indexOf(this._details));
  }

  protected override onAfterShow(message: Message): void {
    super.onAfterShow(message);
    this._context.model.connect();
  }

  protected override onActivateRequest(): void {
    this.node.querySelector<HTMLElement>('[role="listbox"]')?.focus();
  }

  private get _accordion(): AccordionPanel | null {
    return this.content instanceof AccordionPanel ? this.content : null;
  }

  private readonly _choose = (id: string): void => {
    this._isChosen = true;
    this._select(id);
  };

  /** Follow the newest job until the user chooses one, then its restarts. */
  private _onModelChanged(): void {
    const { model } = this._context;
    const before = this._selectedJob;
    const job = this._selectedId === null ? null : model.get(this._selectedId);
    this._selectedJob = job;
    if (before && job === null) {
      this._isChosen = false;
    }
    let id = this._selectedId;
    if (!this._isChosen) {
      id = [...model.jobs].sort(newestFirst)[0]?.id ?? null;
    } else if (before && job && job.children.length > before.children.length) {
      id = job.children.at(-1) ?? id;
    }
    if (id !== this._selectedId) {
      this._select(id);
    }
  }

  private _select(id: string | null): void {
    const { model, trans } = this._context;
    this._selectedId = id;
    this._selectedJob = id === null ? null : model.get(id);
    this._list.setContent(<JobList selectedId={id} onSelect={this._choose} />);
    this._details.setJob(
      id,
      id === null ? (
        <p className="jp-Jobs-placeholder">
          {trans.__('The log of the selected job shows here.')}
        </p>
      ) : (
        <JobSummary
          id={id}
          linkCommand={CommandIDs.showPanel}
          viewCommand={CommandIDs.openLog}
        />
      )
    );
  }

  private readonly _details: JobDetails;
  private readonly _list: JobsWidget;
  private _isChosen = false;
  private _selectedId: string | null = null;
  private _selectedJob: IJob | null | undefined = null;
}
