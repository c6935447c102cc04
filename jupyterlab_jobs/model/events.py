"""The names in a job's output: `output.log` holds bytes, and `events.jsonl` says what they are.

Every event has the `offset` that the log had reached. A `text` event comes before each run of bytes
and names its stream. Other events are rich outputs and readings, in their place between the runs.
"""

STDOUT = "stdout"
STDERR = "stderr"
SYSTEM = "system"  # the runner's own lines
RICH = "rich"  # the text form of a rich output, for readers that show only text

STREAMS = (STDOUT, STDERR, SYSTEM, RICH)

USAGE = "usage"  # a `sample` of what the job's processes consume
REPORTS = "reports"  # of metrics and progress, by the job itself
FETCHED = "fetched"  # the size and time of unsent `files` that the job has opened, by path
READINGS = frozenset({USAGE, REPORTS, FETCHED})
