"""Keeps an SSH host that asks for a password, until the standard input closes."""

import json
import sys

import clusters

try:
    with clusters.start("host") as host:
        backend = host.backend | {"ssh": host.second_factor_alias, "python": host.python}
        print(json.dumps({"backend": backend, "password": host.password}), flush=True)
        sys.stdin.read()
except clusters.MissingProgram as error:
    print(json.dumps({"missing": str(error)}))
