"""python3 -m pbs COMMAND ARGUMENTS..."""

import importlib
import sys

from .site import VERSION, Refusal

command, *arguments = sys.argv[1:]
if arguments == ["--version"]:
    print(f"pbs_version = {VERSION}")
    sys.exit()
try:
    sys.exit(importlib.import_module(f"pbs.{command}").main(arguments))
except Refusal as refusal:
    print(f"{command}: {refusal.message}", file=sys.stderr)
    sys.exit(refusal.code)
