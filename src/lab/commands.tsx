import { Notification } from '@jupyterlab/apputils';
import { addIcon, launchIcon, linkIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { IJob, ISubmitted } from '../api';
import { addJobCommand, addServiceCommand } from '../commands/registering';
import { copy } from '../commands/taking';
import {
  Field,
  InstanceField,
  showForm,
  showNotices,
  TimeLimitField
} from '../components/form';
import type { IJobsContext } from '../context';
import { CommandIDs } from '../tokens';

/** Add the commands that start a JupyterLab as a job, and lead into it. */
export function addLabCommands(context: IJobsContext): void {
  const { model, trans } = context;

  addServiceCommand(context, CommandIDs.startLab, {
    label: trans.__('Start JupyterLab as Job…'),
    caption: trans.__('Start JupyterLab on a compute node'),
    icon: ({ isPalette }) => (isPalette ? undefined : addIcon),
    failure: trans.__('Could not start JupyterLab'),
    run: () => askAndStart(context)
  });

  const ofALab = {
    failure: trans.__('Could not get the link'),
    suits: (job: IJob) => job.kind === 'lab',
    applies: (job: IJob) => job.status === 'running'
  };
  const linkOf = async ({ id }: IJob) => {
    const { url } = await model.client.part(id, 'link');
    if (!url) {
      throw new Error(trans.__('This JupyterLab does not answer yet.'));
    }
    return url;
  };
  addJobCommand(context, CommandIDs.openLab, {
    ...ofALab,
    label: trans.__('Open JupyterLab'),
    icon: launchIcon,
    run: async job => {
      const url = await linkOf(job);
      // After a slow answer, a browser wants another click for a new tab.
      if (!openTab(url)) {
        Notification.info(trans.__('The browser blocked the new tab.'), {
          autoClose: false,
          actions: [
            { label: trans.__('Open JupyterLab'), callback: () => openTab(url) }
          ]
        });
      }
    }
  });
  addJobCommand(context, CommandIDs.copyLabLink, {
    ...ofALab,
    label: trans.__('Copy Link to JupyterLab'),
    icon: linkIcon,
    run: async job => copy(context, await linkOf(job))
  });
}

/** With `noopener`, a blocked tab could not be told from an open one. */
function openTab(url: string): boolean {
  const tab = window.open(url);
  if (tab) {
    tab.opener = null;
  }
  return tab !== null;
}

async function askAndStart(context: IJobsContext): Promise<void> {
  const { model, trans } = context;
  const { instances } = await model.client.listing('instances');
  await showForm(context, {
    title: trans.__('Start JupyterLab as a job'),
    verb: trans.__('Start'),
    initial: { instance: '', timeout: '', image: '', dir: '' },
    fields: (values, change) => (
      <>
        <InstanceField
          instances={instances}
          unnamed={trans.__('Default')}
          value={values.instance}
          onChange={instance => change({ instance })}
        />
        <TimeLimitField
          placeholder="4h"
          value={values.timeout}
          onChange={timeout => change({ timeout })}
        />
        <Field
          label={trans.__('Image')}
          hint={trans.__('JupyterLab is added to an image that lacks it.')}
        >
          <input
            type="text"
            placeholder={trans.__('Default')}
            value={values.image}
            onChange={event => change({ image: event.target.value })}
          />
        </Field>
        <Field
          label={trans.__('Folder')}
          hint={trans.__('On the machine that runs it. No files travel.')}
        >
          <input
            type="text"
            placeholder={trans.__('The home there, or this server’s root')}
            value={values.dir}
            onChange={event => change({ dir: event.target.value })}
          />
        </Field>
      </>
    ),
    busy: trans.__('Submitting JupyterLab…'),
    submit: async values => {
      const given = Object.entries(values).flatMap(([key, text]) =>
        text.trim() ? [[key, text.trim()] as const] : []
      );
      const submitted = await model.client.startLab(Object.fromEntries(given));
      // Whatever fails from here on must not offer to submit it again.
      showStarted(context, submitted).catch(console.warn);
    }
  });
}

async function showStarted(
  { commands, model, trans }: IJobsContext,
  { id, notices }: ISubmitted
): Promise<void> {
  const job = id === null ? null : await model.lookUp(id);
  await commands.execute(CommandIDs.showPanel, { id });
  await showNotices(trans.__('About this JupyterLab'), notices, job);
}
