import { linkIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { IJob } from '../api';
import { copy } from '../commands/taking';
import { ActionButton } from '../components/actions';
import { useJobsContext } from '../components/context';
import { useJobPart } from '../components/fetching';
import { Notice, Sentence } from '../components/text';

const ASK_AGAIN_MS = 1000;
const DOUBT_AFTER_TRIES = 60;
const LOOPBACK = /^(localhost|.+\.localhost|127(\.\d+){3}|\[::1\])$/;

/** The way into a JupyterLab job: a plain link, which no popup blocker stops. */
export function LabLink({ job }: { job: IJob }): React.JSX.Element | null {
  const context = useJobsContext();
  const { trans } = context;
  const [tries, askAgain] = React.useReducer((count: number) => count + 1, 0);
  const { value, error } = useJobPart(job.id, 'link', {
    version: `${job.address} ${job.reason} ${tries}`
  });
  const isSilent = value?.url === null && job.address !== null && !job.reason;
  React.useEffect(() => {
    if (isSilent) {
      const timer = setTimeout(askAgain, ASK_AGAIN_MS);
      return () => clearTimeout(timer);
    }
  }, [isSilent, value]);

  const url = value?.url;
  if (!url && job.message) {
    return null;
  }
  if (error) {
    return <Notice text={trans.__('Could not get its link: %1', error)} />;
  }
  if (!url) {
    return (
      <p className="jp-Jobs-message" role="status">
        {trans.__('Waiting for JupyterLab to answer…')}{' '}
        {tries > DOUBT_AFTER_TRIES &&
          trans.__(
            'If the log shows it running, the site forbids SSH forwarding or its port.'
          )}
      </p>
    );
  }
  const { port } = new URL(url);
  return (
    <>
      <p>
        <a
          className="jp-Jobs-button jp-mod-primary"
          href={url}
          target="_blank"
          rel="noopener noreferrer"
        >
          {trans.__('Open JupyterLab')}
        </a>
        <ActionButton
          icon={linkIcon}
          label={trans.__('Copy Link')}
          onClick={() => copy(context, url)}
        />
      </p>
      {!LOOPBACK.test(location.hostname) && (
        <p className="jp-Jobs-notice">
          <Sentence
            text={command =>
              trans.__(
                'The link works on this server’s machine. On yours, first run %1',
                command
              )
            }
          >
            <code>{`ssh -N -L ${port}:127.0.0.1:${port} ${location.hostname}`}</code>
          </Sentence>
        </p>
      )}
    </>
  );
}
