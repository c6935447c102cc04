"""Reads options from the command line and from #PBS lines, and hands the job to the server."""

import getopt
import os
import re
import shlex
import sys
import time
from pathlib import Path

from .resources import resource_list
from .site import HOST, QUEUE, UNKNOWN_QUEUE, Refusal, ask, whoami

_USAGE = """\
usage: qsub [-a date_time] [-A account_string] [-c interval]
\t[-C directive_prefix] [-e path] [-f ] [-h ] [-I [-X]] [-j oe|eo] [-J X-Y[:Z]]
\t[-k keep] [-l resource_list] [-m mail_options] [-M user_list]
\t[-N jobname] [-o path] [-p priority] [-P project] [-q queue] [-r y|n]
\t[-R o|e|oe] [-S path] [-u user_list] [-W otherattributes=value...]
\t[-v variable_list] [-V ] [-z] [script | -- command [arg1 ...]]
       qsub --version"""
_FLAGS = "a:A:e:fhj:k:l:m:M:N:o:p:P:q:r:S:v:VW:z"
_LEGAL = {
    "-N": r"[A-Za-z0-9_+.-]{1,236}",
    "-a": r"\d{12}\.\d\d",
    "-e": r"[ -~]+",
    "-j": r"oe|eo|n",
    "-k": r"[oed]+|n",
    "-l": r"[^\s=,]+=[^\s,]+(,[^\s=,]+=[^\s,]+)*",
    "-m": r"[abej]+|n",
    "-o": r"[ -~]+",
    "-p": r"-?\d+",
    "-r": r"y|n",
    "-W": r"((depend=afterok(:[\w.]+)+|block=\w+|group_list=[\w.-]+|umask=[0-7]+)(,|$))+",
}
_NO_ENVIRONMENT = Refusal(1, "cannot send environment with the job")


def main(arguments):
    given, operands = _parse(arguments)
    if len(operands) > 1:
        raise Refusal(2, f"too many scripts\n{_USAGE}")
    script, name = _read_script(*operands)
    # Later ones win, so the command line overrides the script.
    pairs = [*_directives(script), *given]
    options, attributes = dict(pairs), _merged(pairs, "-W")
    if options.get("-q", QUEUE) not in (QUEUE, f"{QUEUE}@{HOST}", f"@{HOST}"):
        raise Refusal(UNKNOWN_QUEUE, "Unknown queue")
    job_id = ask(
        "submit",
        script=script,
        umask=int(attributes.get("umask", "22"), 8),
        attributes=_attributes(options, name)
        | {"Resource_List": resource_list(_merged(pairs, "-l"))}
        | {"depend": attributes.get("depend")}
        | {"Submit_arguments": " ".join(arguments) or None},
    )
    if "-z" not in options:
        print(job_id, flush=True)
    return _wait(job_id) if attributes.get("block", "").lower() == "true" else 0


def _parse(arguments):
    try:
        pairs, operands = getopt.getopt(arguments, _FLAGS)
    except getopt.GetoptError as error:
        raise Refusal(2, f"invalid option -- '{error.opt}'\n{_USAGE}") from None
    for flag, value in pairs:
        if not re.fullmatch(_LEGAL.get(flag, ".*"), value, re.DOTALL):
            raise Refusal(2, f"illegal {flag} value\n{_USAGE}")
    return pairs, operands


def _read_script(path="-"):
    if path == "-":
        return os.fsdecode(sys.stdin.buffer.read()), "STDIN"
    try:
        return os.fsdecode(Path(path).read_bytes()), Path(path).name
    except OSError as error:
        raise Refusal(1, f"script file:: {error.strerror}") from None


def _directives(script):
    """The options in #PBS lines, which count only above the first command."""
    for line in map(str.strip, script.split("\n")):
        if line.startswith("#PBS"):
            try:
                yield from _parse(shlex.split(line.removeprefix("#PBS")))[0]
            except (Refusal, ValueError):
                raise Refusal(1, f"directive error:{line.removeprefix('#PBS')} ") from None
        elif line and not line.startswith("#"):
            return


def _merged(pairs, wanted):
    items = [item for flag, value in pairs if flag == wanted for item in value.split(",") if item]
    return dict(item.split("=", 1) for item in items)


def _attributes(options, default_name):
    return {
        "Job_Name": options.get("-N", default_name),
        "Job_Owner": whoami(),
        "Account_Name": options.get("-A"),
        "Error_Path": _output_path(options.get("-e", "./")),
        "Execution_Time": (
            "-a" in options and time.asctime(time.strptime(options["-a"], "%Y%m%d%H%M.%S"))
        )
        or None,
        "Hold_Types": "u" if "-h" in options else "n",
        "Join_Path": options.get("-j", "n"),
        "Keep_Files": options.get("-k", "n"),
        "Mail_Points": options.get("-m", "a"),
        "Mail_Users": options.get("-M"),
        "Output_Path": _output_path(options.get("-o", "./")),
        "Priority": int(options.get("-p", 0)),
        "Rerunable": str(options.get("-r", "y") == "y"),
        "Shell_Path_List": options.get("-S"),
        "Variable_List": _variables(options),
        "project": options.get("-P", "_pbs_project_default"),
    }


def _output_path(text):
    """A folder ends in a slash. The server adds the file's name, which holds the job's number."""
    path = Path(re.sub(r"^[\w.-]+:", "", text)).absolute()
    return f"{HOST}:{path}{'/' if text.endswith('/') or path.is_dir() else ''}"


def _variables(options):
    inherited = ("HOME", "LANG", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ")
    return (
        {f"PBS_O_{name}": os.environ[name] for name in inherited if name in os.environ}
        | {
            "PBS_O_INTERACTIVE_AUTH_METHOD": "resvport",
            "PBS_O_INTERACTIVE_ENCRYPT_METHOD": "",
            "PBS_O_WORKDIR": str(Path.cwd()),
            "PBS_O_SYSTEM": "Linux",
        }
        | (dict(os.environ) if "-V" in options else {})
        | dict(_named_variables(options.get("-v", "")))
        | {"PBS_O_QUEUE": QUEUE, "PBS_O_HOST": HOST}
    )


def _named_variables(text):
    items = shlex.shlex(text, posix=True)
    items.whitespace, items.whitespace_split, items.commenters = ",", True, ""
    try:
        parts = [item.partition("=") for item in items]
    except ValueError:
        raise _NO_ENVIRONMENT from None
    for name, is_given, value in parts:
        # The recorded failure had all four characters. Which of them matters is not known.
        if not is_given and (name not in os.environ or set(os.environ[name]) & set("'\"\\,\t")):
            raise _NO_ENVIRONMENT
        yield name, value if is_given else os.environ[name]


def _wait(job_id):
    while (job := ask("jobs")[job_id])["job_state"] != "F":
        time.sleep(0.1)
    return job.get("Exit_status", 3) % 256
