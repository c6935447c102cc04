"""`python -m jupyterlab_jobs.service [--daemon] [--port N]`, as the client and the CLI call it."""

import gc
import os
import sys

if "--daemon" in sys.argv:
    # A kernel that shuts down ends its descendants, so detach from it.
    if os.fork():
        os._exit(0)
    os.setsid()

gc.disable()  # Collecting during imports only costs time.

from jupyterlab_jobs.service.daemon import main  # noqa: E402

gc.freeze()
gc.enable()

port = int(sys.argv[sys.argv.index("--port") + 1]) if "--port" in sys.argv else 0
sys.exit(main(daemon="--daemon" in sys.argv, port=port))
