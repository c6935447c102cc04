import { expect, test } from '../support/fixtures';

test.use({ autoOpen: false });

test('the panel starts no service until opened, then shows how to start', async ({
  lab,
  page,
  panel,
  server
}) => {
  await server.cli('service', 'stop');
  await lab.open();
  let answer = () => {};
  const answered = new Promise<void>(resolve => (answer = resolve));
  await page.route(/jupyterlab-jobs\/api\/v1\/jobs\?/, async route => {
    await answered;
    await route.continue();
  });
  await expect(server.cli('service', 'status')).rejects.toThrow();
  await lab.clickTab('Jobs');
  await expect(panel.node).toContainText('Loading jobs…');
  answer();
  await expect(panel.node).toContainText(/No jobs yet.*%%remote_job/);

  await server.submit('first', 'echo hello');
  await expect(panel.rows).toHaveText([/first.*Completed/]);
  await expect(panel.log).toContainText('hello');
  await panel.confirm('Delete');
  await expect(panel.node).toContainText('No jobs yet');
  await expect(panel.log).toBeHidden();
});

test('no line is lost or repeated when the service or the server dies', async ({
  lab,
  page,
  panel,
  server
}) => {
  await lab.open();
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

test.describe(() => {
  // A fake clock cannot be uninstalled, so this test has a context of its own.
  test.use({
    context: async ({ browser }, use) => {
      const context = await browser.newContext();
      await use(context);
      await context.close();
    }
  });

  test('an idle panel and page make no requests', async ({
    jobPage,
    lab,
    page,
    panel,
    server
  }) => {
    const id = await server.submit('done', 'echo printed');
    await server.cli('wait', id);
    await page.clock.install();
    const requests: string[] = [];
    page.on('request', request => requests.push(request.url()));
    await lab.open();
    await panel.open('schedules');
    await jobPage.open(id);
    await expect(panel.node).toContainText(/printed.*No schedules/s);
    await expect(jobPage.log).toContainText('printed');

    // Opening a log may end with one more read, after a pause.
    await page.clock.runFor(2000);
    const idleSince = await page.evaluate(() => Date.now());
    // Short of the silence after which a socket counts as dead.
    await page.clock.runFor(25_000);
    await jobPage.show('Results');
    await expect(jobPage.body).toContainText('no variables and no files');
    // JupyterLab ends each address with the time on the page's clock.
    const madeSince = requests.filter(
      url =>
        url.includes('/jupyterlab-jobs/api/') &&
        Number(/\d*$/.exec(url)?.[0]) > idleSince
    );
    expect(madeSince).toEqual([expect.stringContaining('/results')]);
  });
});
