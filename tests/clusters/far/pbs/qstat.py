"""Shows jobs as JSON or as the short table, and the queue as JSON."""

import getopt
import re
import sys
from collections import Counter

from .resources import amount, shown
from .site import (
    FINISHED,
    MAX_WALLTIME,
    QUEUE,
    UNKNOWN_JOB,
    UNKNOWN_QUEUE,
    Refusal,
    ask,
    full_id,
    print_json,
)

_HEADING = """\
Job id            Name             User              Time Use S Queue
----------------  ---------------- ----------------  -------- - -----"""
_STATES = {
    "T": "Transit", "Q": "Queued", "H": "Held", "W": "Waiting", "R": "Running", "E": "Exiting",
    "B": "Begun",
}  # fmt: skip


def main(arguments):
    try:
        pairs, operands = getopt.getopt(arguments, "xfF:Q")
    except getopt.GetoptError as error:
        raise Refusal(2, f"invalid option -- '{error.opt}'") from None
    options = dict(pairs)
    as_json = "-f" in options and options.get("-F", "").lower() == "json"
    if not as_json and options.keys() - {"-x"}:
        raise Refusal(2, "this stand-in has only the short table of jobs, and -f -F json")
    if "-Q" in options:
        return _show_queue(operands)
    jobs, code = _select(operands or [QUEUE], with_history="-x" in options)
    if as_json:
        print_json("Jobs", {job_id: _retyped(job) for job_id, job in jobs.items()})
    elif jobs:
        print(_HEADING, *(_row(job_id, job) for job_id, job in jobs.items()), sep="\n")
    return code


def _select(operands, with_history):
    known, found, code = ask("jobs"), {}, 0
    visible = {key: job for key, job in known.items() if with_history or job["job_state"] != "F"}
    for operand in operands:
        job_id = full_id(operand)
        if operand == QUEUE:
            found |= visible
        elif job_id in visible:
            found[job_id] = visible[job_id]
        elif job_id in known:
            hint = "use -x or -H to obtain historical job information"
            code = _complain(FINISHED, f"{job_id} Job has finished, {hint}")
        elif job_id:
            # As recorded, the jobs after an unknown one are left out.
            return found, _complain(UNKNOWN_JOB, f"Unknown Job Id {job_id}")
        else:
            code = _complain(UNKNOWN_QUEUE, f"Unknown queue destination {operand}")
    return found, code


def _complain(code, message):
    print(f"qstat: {message}", file=sys.stderr)
    return code


def _retyped(job):
    return job | {"Variable_List": {k: _guess_type(v) for k, v in job["Variable_List"].items()}}


def _guess_type(text):
    if re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d{1,2})?", text):
        return int(number) if (number := float(text)).is_integer() else number
    return {"true": True, "false": False}.get(text, text)


def _row(job_id, job):
    user, used = job["Job_Owner"].split("@")[0], job.get("resources_used", {}).get("cput", "0")
    return (
        f"{job_id:<17} {job['Job_Name']:<16.16} {user:<17} {used:>8} {job['job_state']} {QUEUE:<16}"
    )


def _show_queue(names):
    if unknown := [name for name in names if name != QUEUE]:
        print_json("Queue", {})
        return _complain(UNKNOWN_QUEUE, f"Unknown queue {unknown[0]}")
    jobs = [job for job in ask("jobs").values() if job["job_state"] != "F"]
    states = Counter(job["job_state"] for job in jobs)
    running = [job["Resource_List"] for job in jobs if job["job_state"] in "RE"]
    memory = sum(amount("mem", asked.get("mem", "0")) for asked in running)
    counts = {n: sum(asked.get(n, 0) for asked in running) for n in ("mpiprocs", "ncpus", "nodect")}
    queue = {
        "queue_type": "Execution",
        "total_jobs": len(jobs),
        "state_count": "".join(f"{word}:{states[letter]} " for letter, word in _STATES.items()),
        "resources_max": {"walltime": MAX_WALLTIME},
        "resources_assigned": {"mem": shown("mem", memory), **counts},
        "enabled": "True",
        "started": "True",
    }
    print_json("Queue", {QUEUE: queue})
    return 0
