import os from 'node:os';

import { expect, test } from '../support/fixtures';

const WHOLE_MACHINE = ['--cpus', String(os.availableParallelism())];

test('the list shows the queue and failures, and obeys the keyboard', async ({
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
  await expect(panel.selectedRow).toContainText('next');
  await expect(panel.node).toContainText('No output yet.');
  await page.keyboard.press('End');
  await expect(panel.summary.locator('.jp-Jobs-message')).toContainText('3');
  await page.keyboard.press('Enter');
  await expect(panel.tab.log).toContainText('oops');

  await panel.row('next').click({ button: 'right' });
  await page.getByRole('menuitem', { name: 'Kill' }).click();
  await page
    .locator('.jp-Dialog')
    .getByRole('button', { name: 'Kill' })
    .click();
  await expect(panel.row('last')).toContainText('Queued #1');
  gate.open();
  await expect(panel.row('last')).toContainText('Completed');
});

test('a live job is restarted only if confirmed, and can be forced to end', async ({
  page,
  panel,
  server
}) => {
  const never = server.gate('never').shell;
  const parent = await server.submit('willing', never);
  await panel.open();
  await panel.row('willing').click();
  await panel.button('Restart').click();
  await page
    .locator('.jp-Dialog')
    .getByRole('button', { name: 'Cancel' })
    .click();
  expect(await server.jobs()).toMatchObject([{ status: 'running' }]);

  await panel.confirm('Restart');
  await expect(panel.rows).toHaveText([/Running/, /Stopped/]);
  await expect(panel.selectedRow).toContainText('Running');
  await panel.button(`Show job ${parent}`).click();
  await expect(panel.selectedRow).toContainText('Stopped');

  await server.submit('stubborn', `trap '' INT TERM; echo ready; ${never}`);
  await panel.row('stubborn').click();
  await expect(panel.log).toContainText('ready');
  await panel.confirm('Kill');
  await expect(panel.row('stubborn')).toContainText('Stopping');
  await panel.confirm('Force Kill');
  await expect(panel.row('stubborn')).toContainText('Stopped');
});

test("a failed action shows the server's message", async ({
  page,
  panel,
  server
}) => {
  const id = await server.submit('fleeting', 'true');
  await panel.open();
  await panel.button('Delete').click();
  await server.cli('delete', id);
  const dialog = page.locator('.jp-Dialog');
  await dialog.getByRole('button', { name: 'Delete' }).click();
  await expect(dialog).toContainText('Could not delete the job');
  await expect(dialog).toContainText(id);
});

test('older jobs come on demand', async ({ panel, request, server }) => {
  const id = await server.submit('again', 'true');
  await server.cli('wait', id);
  // Runs wait behind this one, so the copies can end without starting.
  await server.submit('hog', server.gate('never').shell, ...WHOLE_MACHINE);
  const post = async (route: string) => {
    const response = await request.post(
      `${server.url}/jupyterlab-jobs/api/v1/jobs/${route}`,
      { data: {}, headers: { Authorization: `token ${server.token}` } }
    );
    await expect(response).toBeOK();
    return (await response.json()) as { id: string };
  };
  for (let count = 0; count < 55; count++) {
    await post(`${(await post(`${id}/restart`)).id}/kill`);
  }

  await panel.open();
  await expect(panel.rows).toHaveCount(51);
  await expect(panel.rows.first()).toContainText('hog');
  await panel.button('Show older jobs').click();
  await expect(panel.rows).toHaveCount(57);
  await expect(panel.button('Show older jobs')).toBeHidden();
});
