import { expect, test } from '../support/fixtures';

test('HTML stays text, and colours follow the theme', async ({
  page,
  panel,
  server
}) => {
  const html = '<img src=x><b>bold</b>';
  await server.submit(
    html,
    String.raw`printf '${html}\n\033[31mred\033[0m\nbad \377 byte\n'`
  );
  await panel.open();
  await expect(panel.row(html)).toContainText('Completed');
  await expect.poll(() => panel.logRows()).toEqual([html, 'red', 'bad � byte']);
  await panel.button('Open Log in a Tab').click();
  await expect(page.getByRole('tab', { name: html })).toBeVisible();
  await expect(panel.tab.log).toContainText(html);
  await expect(page.locator('#main').locator('img[src=x], b')).toHaveCount(0);

  // The exact shade is adjusted for contrast.
  const colour = await panel.log
    .getByText('red')
    .evaluate(node => getComputedStyle(node).color);
  const [red = 0, ...others] = Array.from(colour.matchAll(/\d+/g), Number);
  expect(red).toBeGreaterThan(2 * Math.max(...others));
  expect(await panel.download('Raw')).toContain('\x1b[31mred');
  expect(await panel.download('Plain')).toContain('\nred\n');

  const viewport = panel.node.locator('.xterm-viewport');
  await expect(viewport).toHaveCSS('background-color', 'rgb(255, 255, 255)');
  await page.theme.setDarkTheme();
  await expect(viewport).toHaveCSS('background-color', 'rgb(17, 17, 17)');
});

test('progress bars wider than the panel redraw in place', async ({
  page,
  panel,
  server
}) => {
  const gate = server.gate('bars');
  const bar = '#'.repeat(70);
  const draw = (percent: number) =>
    String.raw`printf '\router:${percent}%%${bar}\n\rinner:${percent}%%${bar}\033[A'`;
  const screenAt = (percent: number) =>
    `startouter:${percent}%${bar}inner:${percent}%${bar}`;
  const screen = async () => (await panel.logRows()).join('');
  const script = ['echo start', draw(5), gate.shell, draw(50), draw(100)];
  await server.submit('bars', script.join('; '));
  await panel.open();
  await expect.poll(screen).toBe(screenAt(5));
  gate.open();
  await expect.poll(screen).toBe(screenAt(100));

  await page.sidebar.setWidth(700);
  await expect.poll(() => panel.logRows()).toHaveLength(3);
  expect(await screen()).toBe(screenAt(100));
});

test('a flood is skipped with a mark, and scrolling back holds still', async ({
  page,
  panel,
  server
}) => {
  const flood = server.gate('flood');
  const more = server.gate('more');
  const script = [
    'echo before',
    flood.shell,
    `seq -f 'line %070.0f' 300000`,
    'echo after',
    more.shell,
    'echo the end'
  ];
  const id = await server.submit('flood', script.join('; '));
  await panel.open();
  await expect(panel.log).toContainText('before');
  await panel.button('Open Log in a Tab').click();
  await expect(panel.tab.log).toContainText('before');
  let bytesRead = 0;
  page.on('requestfinished', async request => {
    if (request.url().includes(`${id}/output`)) {
      bytesRead += (await request.sizes()).responseBodySize;
    }
  });

  // The tab follows the flood as it comes; the hidden panel has to catch up.
  await page.sidebar.close();
  flood.open();
  await expect(panel.tab.log).toContainText(/300000\s*after/);
  await panel.open();
  await expect(panel.log).toContainText(/after/);
  await expect(panel.node).toContainText('This is the end of the log.');
  expect(bytesRead).toBeLessThan(300_000 * 76);

  await panel.log.click({ force: true });
  await page.keyboard.press('Home');
  more.open();
  await expect(panel.tab.log).toContainText('the end');
  await expect(panel.log).not.toContainText('the end');
  await page.keyboard.press('End');
  await expect(panel.log).toContainText('the end');

  await page.reload();
  await expect(panel.log).toContainText('the end');
  await panel.log.click({ force: true });
  await page.keyboard.press('Home');
  await expect(panel.log).toContainText(/kB skipped/);
});
