"""The program's output goes to our stdout and stderr, byte for byte. Our own lines go to stderr."""

from __future__ import annotations

import base64
import json
import sys
from typing import Any

import click

from jupyterlab_jobs.model import events
from jupyterlab_jobs.storage.records import to_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def say(*lines: str) -> None:
    for line in lines:
        click.echo(line, err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(to_json(value), indent=2))


def print_output(item: dict[str, Any]) -> None:
    if item["type"] == "text":
        is_error = item["stream"] in (events.STDERR, events.SYSTEM)
        target = (sys.stderr if is_error else sys.stdout).buffer
        target.write(base64.b64decode(item["data"]))
        target.flush()
    elif item["type"] == "notice":
        say(item["message"])
