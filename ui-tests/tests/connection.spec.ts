import { expect, test } from '../support/fixtures';

test('the panel asks nothing until opened, then shows how to start', async ({
  page,
  panel,
  server
}) => {
  const requests = () =>
    page.evaluate(() =>
      performance
        .getEntriesByType('resource')
        .filter(({ name }) => name.includes('/jupyterlab-jobs/api/'))
        .map(({ name }) => name)
    );
  expect(await requests()).toEqual([]);
  await panel.open();
  await expect(panel.node).toContainText(/No jobs yet.*%%remote_job/);
  expect(await requests()).not.toEqual([]);

  await server.submit('first', 'echo hello');
  await expect(panel.rows).toHaveText([/first.*Completed/]);
  await expect(panel.log).toContainText('hello');
  await panel.confirm('Delete');
  await expect(panel.node).toContainText('No jobs yet');
  await expect(panel.log).toBeHidden();
});

test('no line is lost or repeated when the service or the server dies', async ({
  page,
  panel,
  server
}) => {
  const first = server.gate('service');
  const second = server.gate('server');
  const script = `seq 1 4; ${first.shell}; seq 5 8; ${second.shell}; seq 9 12`;
  const id = await server.submit('counter', script);
  const expectCountTo = (last: number) =>
    expect
      .poll(async () =>
        (await panel.logRows()).filter(row => /^\d+$/.test(row))
      )
      .toEqual(Array.from({ length: last }, (_, index) => String(index + 1)));
  await panel.open();
  await expectCountTo(4);

  const status = await server.cli('service', 'status', '--json');
  process.kill((JSON.parse(status) as { pid: number }).pid, 'SIGKILL');
  first.open();
  await expectCountTo(8);
  await expect(panel.rows).toHaveText([/Running/]);

  // JupyterLab's own dialog about the lost server would cover the panel.
  const dialog = page.locator('.jp-Dialog');
  await page.addLocatorHandler(dialog, () =>
    dialog.getByRole('button', { name: 'Close' }).last().click()
  );
  await server.stop();
  const alert = panel.node.getByRole('alert');
  await expect(alert).toContainText(/Disconnected.*does not answer/);
  await expect(panel.button('Kill')).toBeDisabled();
  second.open();
  await server.cli('wait', id);
  await server.start();
  await expect(alert).toBeHidden();
  await expectCountTo(12);
  await expect(panel.rows).toHaveText([/Completed/]);
});

test('the panel says that it is loading until the list arrives', async ({
  page,
  panel
}) => {
  let answer = () => {};
  const answered = new Promise<void>(resolve => (answer = resolve));
  await page.route(/jupyterlab-jobs\/api\/v1\/jobs\?/, async route => {
    await answered;
    await route.continue();
  });
  await panel.open();
  await expect(panel.node).toContainText('Loading jobs…');
  answer();
  await expect(panel.node).toContainText('No jobs yet');
});

test('a job whose backend wants a sign-in says so, and can be killed', async ({
  panel,
  server
}) => {
  server.configure(
    'backends: {lab: {type: ray, address: "http://127.0.0.1:1", token-file: /no/token}}'
  );
  await server.submit('patient', 'true', '--backend', 'lab');
  await panel.open();
  await expect(panel.row('patient')).toContainText('Needs sign-in');
  await expect(panel.summary).toContainText('/no/token');
  await panel.confirm('Kill');
  await expect(panel.row('patient')).toContainText('Stopped');
});
