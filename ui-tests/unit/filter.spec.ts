/** The panel's list filter. A Python test gives the service's the same cases. */
import { expect, test } from '@playwright/test';
import fs from 'node:fs';
import path from 'node:path';

import type { IJob, IJobsFilter } from '../../src/api';
import { matches } from '../../src/utils/job';

const FIXTURE = path.join(__dirname, '../../tests/fixtures/job_filters.json');

test('the panel shows the jobs that the service finds', () => {
  const { jobs, cases } = JSON.parse(fs.readFileSync(FIXTURE, 'utf8')) as {
    jobs: IJob[];
    cases: { filter: IJobsFilter; ids: string[] }[];
  };
  for (const { filter, ids } of cases) {
    const found = jobs.filter(job => matches(job, filter)).map(job => job.id);
    expect(found, JSON.stringify(filter)).toEqual(ids);
  }
});
