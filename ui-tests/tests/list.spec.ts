import os from 'node:os';

import { expect, test } from '../support/fixtures';
import { fromPalette } from '../support/jupyterlab';

const WHOLE_MACHINE = ['--cpus', String(os.availableParallelism())];

test('the list shows the queue and failures, and obeys the keyboard', async ({
  dialog,
  jobPage,
  page,
  panel,
  server
}) => {
  const gate = server.gate('hog');
  await panel.open();
  await server.submit('broken', 'echo oops; exit 3');
  await server.submit('hog', gate.shell, ...WHOLE_MACHINE);
  await server.submit('next', 'true', ...WHOLE_MACHINE);
  await server.submit('last', 'true', ...WHOLE_MACHINE);
  await expect(panel.rows).toHaveText([
    /hog.*Running/,
    /next.*Queued #1/,
    /last.*Queued #2/,
    /broken.*Failed/
  ]);

  await panel.row('hog').click();
  await page.keyboard.press('ArrowDown');
  await expect(panel.selectedRows).toContainText('next');
  await expect(panel.node).toContainText('No output yet.');
  await page.keyboard.press('End');
  await expect(panel.summary.locator('.jp-Jobs-message')).toContainText('3');
  await page.keyboard.press('Enter');
  await expect(jobPage.log).toContainText('oops');

  await panel.row('next').click({ button: 'right' });
  await page.getByRole('menuitem', { name: 'Kill' }).click();
  await dialog.press('Kill');
  await expect(panel.row('last')).toContainText('Queued #1');
  gate.open();
  await expect(panel.row('last')).toContainText('Completed');
});

test('a live job is restarted, if confirmed, on another instance, and can be forced to end', async ({
  dialog,
  panel,
  server
}) => {
  const never = server.gate('never').shell;
  const parent = await server.submit('willing', never);
  await panel.open();
  await panel.row('willing').click();
  await panel.button('Restart…').click();
  await dialog.press('Cancel');
  expect(await server.jobs()).toMatchObject([{ status: 'running' }]);

  await panel.button('Restart…').click();
  await dialog.field('Instance').selectOption('c1.4');
  await dialog.field('Time limit').fill('soon');
  await dialog.press('Restart');
  await expect(dialog.node.getByRole('alert')).toContainText('soon');
  expect(await server.jobs()).toMatchObject([{ status: 'running' }]);
  await dialog.field('Time limit').fill('2h');
  await dialog.press('Restart');
  await expect(panel.rows).toHaveText([/Running.*c1\.4/, /Stopped/]);
  await expect(panel.selectedRows).toContainText('Running');
  await panel.button(`Show job ${parent}`).click();
  await expect(panel.selectedRows).toContainText('Stopped');

  await panel.row('Running').click();
  await panel.confirm('Kill');

  await server.submit('stubborn', `trap '' INT TERM; echo ready; ${never}`);
  await panel.row('stubborn').click();
  await expect(panel.log).toContainText('ready');
  await panel.confirm('Kill');
  await expect(panel.row('stubborn')).toContainText('Stopping');
  await panel.confirm('Force Kill');
  await expect(panel.row('stubborn')).toContainText('Stopped');
});

test('jobs are searched and filtered, and several are killed and deleted', async ({
  deadAddress,
  dialog,
  notebook,
  page,
  panel,
  server
}) => {
  server.configure(
    `backends: {other: {type: ray, address: "http://${deadAddress}", token-file: /no/token}}`
  );
  const never = server.gate('never').shell;
  await server.submit('alpha', never, '--backend', 'local');
  await server.submit('beta', never, '--backend', 'other');
  const failed = await server.submit('gamma', 'false', '--backend', 'local');
  await notebook.open('mine.ipynb', [
    '%%remote_job --name delta --backend local\n1'
  ]);
  await notebook.run(0);
  await page.keyboard.press('Escape');

  await fromPalette(page, 'Search Jobs');
  await expect(panel.node.getByRole('searchbox')).toBeFocused();
  await page.keyboard.type('TA');
  await expect(panel.rows).toHaveText([/beta/, /delta/]);
  await panel.node.getByLabel('Backend', { exact: true }).selectOption('other');
  await expect(panel.rows).toHaveText([/beta/]);
  await panel.node.getByLabel('Status').selectOption('Failed');
  await panel.button('Clear Filters').click();
  await panel.node.getByLabel('Status').selectOption('Failed');
  await expect(panel.rows).toHaveText([/gamma/]);
  await panel.node.getByLabel('Status').selectOption('Any status');
  await panel.button('Only jobs of this notebook').click();
  await expect(panel.rows).toHaveText([/delta/]);
  await panel.button('Only jobs of this notebook').click();

  await panel.row('alpha').click();
  await panel.row('beta').click({ modifiers: ['ControlOrMeta'] });
  await panel.confirm('Kill');
  await expect(panel.selectedRows).toHaveText([/Stopped/, /Stopped/]);

  await panel.rows.first().click();
  await page.keyboard.press('Shift+End');
  await expect(panel.node).toContainText('4 jobs are selected.');
  await page.keyboard.press('Delete');
  await expect(dialog.node).toContainText('Delete 4 jobs?');
  // One that fails does not spare the others.
  await server.cli('delete', failed);
  await dialog.press('Delete');
  await expect(dialog.node).toContainText('Could not delete the job');
  await expect(dialog.node).toContainText(failed);
  await expect(panel.node).toContainText('No jobs yet');
});

test('older jobs come by scrolling, and only those in view are drawn', async ({
  page,
  panel,
  server
}) => {
  const id = await server.submit('again', 'true');
  await server.cli('wait', id);
  // Runs wait behind this one, so the copies can end without starting.
  await server.submit('hog', server.gate('never').shell, ...WHOLE_MACHINE);
  for (let count = 0; count < 60; count++) {
    await server.post(
      `jobs/${(await server.post(`jobs/${id}/restart`)).id}/kill`
    );
  }

  await panel.open();
  await expect(panel.rows.first()).toContainText('hog');
  await panel.rows.first().hover();
  await expect(async () => {
    await page.mouse.wheel(0, 5000);
    await expect(panel.row('Completed')).toBeInViewport({ timeout: 500 });
  }).toPass();
  await expect(panel.row('Completed')).toHaveAttribute('aria-posinset', '62');
  expect(await panel.rows.count()).toBeLessThan(30);
});

test('backends say what is free, or why not, and Sign In opens a terminal', async ({
  deadAddress,
  host,
  page,
  panel,
  server
}) => {
  server.configure(`
backends:
  local: {cpus: 2}
  lab: {type: ray, address: "http://${deadAddress}", token-file: /no/token}
  down: {type: ray, address: "http://${deadAddress}"}
  box: ${JSON.stringify(host.backend)}`);
  await server.submit('patient', 'true', '--backend', 'lab');
  await panel.open();
  await expect(panel.row('patient')).toContainText('Needs sign-in');
  await expect(panel.summary).toContainText('/no/token');
  await panel.confirm('Kill');
  await expect(panel.row('patient')).toContainText('Stopped');

  await fromPalette(page, 'Show Instances');
  const local = panel.entry('local');
  await expect(local).toContainText(/Ready.*2 of 2 CPUs/);
  await server.submit(
    'one',
    server.gate('never').shell,
    '--cpus',
    '1',
    '--backend',
    'local'
  );
  await expect(local).toContainText('1 of 2 CPUs');
  await expect(panel.entry('down')).toContainText(
    new RegExp(`Unreachable.*${deadAddress}`)
  );

  await expect(panel.entry('box')).toContainText('Needs sign-in');
  let said = '';
  page.on('websocket', socket =>
    socket.on('framereceived', ({ payload }) => (said += String(payload)))
  );
  await panel.entry('box').getByRole('button', { name: 'Sign In' }).click();
  await expect.poll(() => said).toContain('password');
  await page.keyboard.type(`${host.password}\n`);
  await expect(panel.entry('box')).toContainText('Ready');
  await expect(page.locator('.jp-Terminal')).toHaveCount(0);
});
