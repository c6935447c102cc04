"""Starts JupyterLab for the browser tests, with its token and XSRF checks left on."""

import json
import sys
from functools import cache

OPTIONS = [
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--ServerApp.allow_root=True",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--ServerApp.open_browser=False",
]


def main() -> None:
    # Without this package, jsonschema skips two seconds of building a grammar that nothing uses.
    sys.modules["rfc3987_syntax"] = None
    from jsonschema import Draft7Validator
    from jupyterlab.labapp import LabApp

    # JupyterLab validates every settings schema on each page load. Once is enough.
    check = Draft7Validator.check_schema
    check_text = cache(lambda text: check(json.loads(text)))
    Draft7Validator.check_schema = lambda schema, **_: check_text(json.dumps(schema))

    LabApp.launch_instance([*OPTIONS, *sys.argv[1:]])


main()
