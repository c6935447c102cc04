/** Tables and definition lists. */

import { caretDownIcon, caretUpIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { IContents, IFileRow } from '../api';
import { formatSize } from '../utils/format';
import { useJobsContext } from './context';

/** The column by which a table is sorted, and the direction. */
export interface IOrder {
  readonly column: number;
  readonly isDescending: boolean;
}

/** A table whose column titles can be buttons that sort it. */
export function Table(props: {
  label: string;
  /** A column's title, and the class of its cells. */
  columns: readonly (readonly [
    title: string,
    kind?: 'code' | 'number' | 'buttons'
  ])[];
  rows: readonly (readonly React.ReactNode[])[];
  /** With both of these, the titles are buttons. The caller sorts the rows. */
  order?: IOrder;
  onOrder?: (order: IOrder) => void;
}): React.JSX.Element {
  const { columns, order, onOrder } = props;
  const direction = order?.isDescending ? 'descending' : 'ascending';
  const caret = order?.isDescending ? caretDownIcon : caretUpIcon;
  return (
    <table className="jp-Jobs-table" aria-label={props.label}>
      <thead>
        <tr>
          {columns.map(([title, kind], column) => (
            <th
              key={column}
              scope="col"
              data-kind={kind}
              aria-sort={order?.column === column ? direction : undefined}
            >
              {order && onOrder ? (
                <button
                  onClick={() =>
                    onOrder({
                      column,
                      isDescending:
                        order.column === column && !order.isDescending
                    })
                  }
                >
                  {title}
                  <caret.react tag="span" aria-hidden="true" />
                </button>
              ) : (
                title
              )}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {props.rows.map((cells, row) => (
          <tr key={row}>
            {columns.map(([, kind], column) => (
              <td key={column} data-kind={kind}>
                {cells[column]}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

/** A list of names and values. Items without a value are left out. */
export function DefinitionList(props: {
  items: readonly (readonly [string, React.ReactNode])[];
}): React.JSX.Element {
  return (
    <dl className="jp-Jobs-definitions">
      {props.items
        .filter(([, value]) => value || value === 0)
        .map(([name, value]) => (
          <React.Fragment key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </React.Fragment>
        ))}
    </dl>
  );
}

/** The variables that went into a job, or came out of it. */
export function VariableTable({
  contents
}: {
  contents: IContents;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  return (
    <Table
      label={trans.__('Variables')}
      columns={[
        [trans.__('Variable'), 'code'],
        [trans.__('Type'), 'code'],
        [trans.__('Size'), 'number'],
        [trans.__('Note')]
      ]}
      rows={contents.variables.map(({ name, type, size, why }) => [
        name,
        type,
        formatSize(size),
        why
      ])}
    />
  );
}

/** The files that went into a job, or came out of it. */
export function FileTable(props: {
  contents: IContents;
  actions?: (file: IFileRow) => React.ReactNode;
}): React.JSX.Element {
  const { trans } = useJobsContext();
  const { files, file_count, file_size } = props.contents;
  const note = (file: IFileRow) =>
    ({
      file: props.actions?.(file),
      folder: null,
      deleted: trans.__('deleted'),
      link: trans.__('a link to %1', file.to),
      mount: trans.__('linked to %1, not copied', file.to)
    })[file.kind];
  return (
    <>
      <Table
        label={trans.__('Files')}
        columns={[
          [trans.__('File'), 'code'],
          [trans.__('Size'), 'number'],
          props.actions ? [trans.__('Actions'), 'buttons'] : [trans.__('Note')]
        ]}
        rows={files.map(file => [
          file.path,
          file.kind === 'file' && formatSize(file.size),
          note(file)
        ])}
      />
      {file_count > files.length && (
        <p className="jp-Jobs-muted">
          {trans.__(
            'These are the first %1 of %2 files, which take %3.',
            files.length.toLocaleString(),
            file_count.toLocaleString(),
            formatSize(file_size)
          )}
        </p>
      )}
    </>
  );
}
