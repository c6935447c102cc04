"""The installation that the stand-ins play, and how its commands talk to it and to their user."""

import getpass
import json
import socket
import time

VERSION, HOST, QUEUE = "23.06.06", "pbshost", "workq"
SPOOL = "/var/spool/pbs"
SOCKET = f"{SPOOL}/socket"
MAX_WALLTIME = "24:00:00"
AVAILABLE = {"mem": "16gb", "ncpus": 8, "ngpus": 1, "scratch_local": "100gb"}

FINISHED, UNKNOWN_JOB, UNKNOWN_QUEUE = 35, 153, 170


class Refusal(Exception):  # noqa: N818
    def __init__(self, code, message):
        self.code, self.message = code, message


def ask(request, **details):
    with socket.socket(socket.AF_UNIX) as connection:
        if error := connection.connect_ex(SOCKET):
            raise Refusal(255, f"cannot connect to server {HOST} (errno={error})")
        connection.sendall(json.dumps([request, details]).encode() + b"\n")
        return json.load(connection.makefile())


def whoami():
    return f"{getpass.getuser()}@{HOST}"


def full_id(text):
    """A job's id with its server, or None if the text is no id."""
    number, _, server = text.partition(".")
    return f"{number}.{server or HOST}" if number.isdecimal() else None


def print_json(key, items):
    reply = {"timestamp": int(time.time()), "pbs_version": VERSION, "pbs_server": HOST}
    print(_with_tabs(reply | ({key: items} if items else {})))


def _with_tabs(value, depth=0):
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    indent = "\t" * depth
    rows = [f"\n{indent}\t{json.dumps(k)}:\t{_with_tabs(v, depth + 1)}" for k, v in value.items()]
    return f"{{{','.join(rows)}\n{indent}}}"
