import AxeBuilder from '@axe-core/playwright';
import type { Page } from '@playwright/test';

/** The serious accessibility faults that axe finds within these elements. */
export async function seriousFindings(page: Page, ...selectors: string[]) {
  const axe = new AxeBuilder({ page }).setLegacyMode();
  selectors.forEach(selector => axe.include(selector));
  const { violations } = await axe.analyze();
  return violations
    .filter(({ impact }) => impact === 'serious' || impact === 'critical')
    .flatMap(({ id, nodes }) => nodes.map(node => `${id}: ${node.html}`));
}
