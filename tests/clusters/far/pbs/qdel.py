"""Deletes jobs. With -x it also makes the server forget them."""

import getopt
import sys

from .site import FINISHED, UNKNOWN_JOB, Refusal, ask, full_id, whoami

_USAGE = "usage:\n\tqdel [-W force|suppress_email=X] [-x] job_identifier..."
_REASONS = {FINISHED: "Job has finished", UNKNOWN_JOB: "Unknown Job Id"}


def main(arguments):
    try:
        options, operands = getopt.getopt(arguments, "W:x")
    except getopt.GetoptError as error:
        raise Refusal(2, f"invalid option -- '{error.opt}'\n{_USAGE}") from None
    if not operands:
        print(_USAGE, file=sys.stderr)
        return 2
    how = {"force": ("-W", "force") in options, "forget": ("-x", "") in options}
    code = 0
    for operand in operands:
        if not (job_id := full_id(operand)):
            print(f"qdel: illegally formed job identifier: {operand}", file=sys.stderr)
            code = 1
        elif failure := ask("delete", job_id=job_id, by=whoami(), **how):
            print(f"qdel: {_REASONS[failure]} {job_id}", file=sys.stderr)
            code = failure
    return code
