"""Starts `python -m MODULE` in milliseconds, by forking a process that has done the imports.

The result is a real process, with the folder, variables, arguments and streams that it was asked
for. Importing is most of what a kernel or a service costs to start, and the tests start hundreds.

    fork_server.py serve SOCKET MODULE...       imports the modules, and serves until stdin closes
    fork_server.py start SOCKET MODULE ARG...   has the server start one, with our own streams
"""

import marshal
import os
import socket
import sys


def start(address, arguments, folder, environment, streams=(0, 1, 2)):
    """Have the server at `address` run `python -m *arguments`, and return the process id."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], streams)
        connection.sendall(marshal.dumps((list(arguments), str(folder), dict(environment))))
        connection.shutdown(socket.SHUT_WR)
        return int(connection.recv(32))


class ForkServer:
    """A server that has imported `modules`. `a.*` stands for a package with all that is in it."""

    def __init__(self, address, modules):
        import subprocess

        self.address = str(address)
        self._start_up_variables = _start_up_variables(os.environ)
        # Reserves room in which each child writes its own arguments and variables.
        command = [sys.executable, __file__, "serve", self.address, *modules, " " * 1024]
        environment = {**os.environ, "PADDING": " " * 32768}
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline(), f"Could not import {modules}"

    def suits(self, environment):
        """False if the process must really start, since it would start differently."""
        is_alike = _start_up_variables(environment) == self._start_up_variables
        return is_alike and sys.platform == "linux"

    def command(self, *arguments):
        """What to run in place of `python -m *arguments`. It exits once the process has started."""
        return [sys.executable, "-IS", __file__, "start", self.address, *arguments]

    def close(self):
        self._process.communicate()


def _start_up_variables(environment):
    """Those that Python or a library reads only once, as it is loaded."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(("PYTHON", "LD_", "OMP_", "CUDA_", "LC_")) and name != "PYTHONUNBUFFERED"
    }


def _import(names):
    from importlib import import_module
    from pkgutil import walk_packages

    for name in filter(str.strip, names):
        module = import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for inner in walk_packages(module.__path__, f"{module.__name__}."):
                if not inner.name.endswith(".__main__"):
                    import_module(inner.name)


def _serve(address, modules):
    import ctypes  # noqa: F401 - for the children
    import gc
    import runpy
    import select
    import signal

    del sys.path[0]  # the folder of the tests
    # An optional import of jsonschema's, which takes two seconds.
    sys.modules["rfc3987_syntax"] = None
    gc.disable()
    _import(modules)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            connection = listener.accept()[0]
            if not os.fork():
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection:
        module = _become_requested_process(connection)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _become_requested_process(connection):
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb") as request:
        arguments, folder, environment = marshal.loads(request.read())
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.argv = arguments
    os.environ.clear()
    os.environ.update(environment)
    _show_in_proc([sys.executable, "-m", *arguments], [f"{k}={v}" for k, v in environment.items()])
    connection.sendall(b"%d" % os.getpid())
    return arguments[0]


def _show_in_proc(arguments, variables):
    """Overwrite what /proc shows as our command line and our first environment.

    The extension compares a kernel's variables with those, to find which the notebook has set.
    """
    import ctypes

    with open("/proc/self/stat") as stat:  # noqa: PTH123 - pathlib would slow `start` down
        bounds = [int(field) for field in stat.read().rpartition(")")[2].split()[45:49]]
    for texts, (begin, end) in ((arguments, bounds[:2]), (variables, bounds[2:])):
        data = b"".join(os.fsencode(text) + b"\0" for text in texts)
        assert len(data) <= end - begin, "The fork server's padding is too small"
        ctypes.memmove(begin, data.ljust(end - begin, b"\0"), end - begin)


if __name__ == "__main__":
    verb, address, *rest = sys.argv[1:]
    if verb == "serve":
        _serve(address, rest)
    else:
        start(address, rest, os.getcwd(), os.environ)  # noqa: PTH109
