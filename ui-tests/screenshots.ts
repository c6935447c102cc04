import path from 'node:path';

import { expect, test } from './support/fixtures';

const IMAGES = path.join(__dirname, '..', 'docs', 'images');

const SETUP = `%load_ext jupyterlab_jobs
import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
X, y = load_digits(return_X_y=True)`;

const TRAIN = `%%remote_job --instance c1.2 --name train-digits
model = MLPClassifier(hidden_layer_sizes=256, random_state=0)
for epoch in range(1, 61):
    model.partial_fit(X, y, classes=range(10))
    if epoch % 20 == 0:
        print(f"epoch {epoch}  loss {model.loss_:.4f}")
plt.figure(figsize=(6, 1.8))
plt.semilogy(model.loss_curve_);`;

const SEARCH = String.raw`
import time
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC
from tqdm import tqdm

X, y = load_digits(return_X_y=True)
for C in tqdm([2 ** (step / 4 - 4) for step in range(40)], ncols=46):
    score = cross_val_score(SVC(C=C), X, y).mean()
    colour = 32 if score > 0.96 else 33
    tqdm.write(f"C={C:<6.2f} accuracy \033[{colour}m{score:.4f}\033[0m")
    time.sleep(0.5)
`;

test.use({ viewport: { width: 1200, height: 800 } });

test('the pictures in the docs', async ({ notebook, page, panel, server }) => {
  // A size that any machine can grant, so that no notice describes this one.
  server.configure('instances: {c1.2: {backend: local, cpus: 2}}');
  await server.submit('fetch-data', 'sleep 2');
  await server.submit('export-onnx', 'exit 1');
  await notebook.open('digits.ipynb', [SETUP, TRAIN, 'model.score(X, y)']);
  await panel.open();
  await page.sidebar.setWidth(370);
  for (const cell of [0, 1, 2]) {
    await notebook.run(cell);
  }
  await server.cli(
    'run',
    '--detach',
    '--name',
    'search-svm',
    '--',
    'python',
    '-c',
    SEARCH
  );
  await expect(panel.log).toContainText('C=4.00', { timeout: 90_000 });
  await notebook.output(2).scrollIntoViewIfNeeded();
  await page.mouse.move(0, 0);

  await page.screenshot({ path: path.join(IMAGES, 'panel-light.png') });
  await page.theme.setDarkTheme();
  await page.screenshot({ path: path.join(IMAGES, 'panel-dark.png') });
});
