"""Like `python -m`, for a Jupyter server, whose start it makes two seconds shorter."""

import runpy
import sys

sys.path.pop(0)
# Without it jsonschema builds no grammar for IRIs, which nothing here has.
sys.modules["rfc3987_syntax"] = None
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
