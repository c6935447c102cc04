"""A loopback port outside a sandbox that leads to one inside it."""

import socket

import psutil

from .filesystem import FAR_PROGRAMS


class Forwarder:
    def __init__(self, sandbox, far_port, *, port=0, new_socket=socket.socket):
        self._sandbox, self._far_port, self._new_socket = sandbox, far_port, new_socket
        # Bound but never listening: it keeps the port ours while the forwarder is stopped.
        self._reservation = self._bind(port)
        self.port = self._reservation.getsockname()[1]
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservation.close()

    def start(self):
        if self._process:
            return
        with self._bind(self.port) as listener:
            listener.listen(128)
            numbers = map(str, (listener.fileno(), self._far_port))
            self._process = self._sandbox.start(
                "forwarder",
                ["python3", "-IS", f"{FAR_PROGRAMS}/forward.py", *numbers],
                pass_fds=[listener.fileno()],
            )

    def stop(self):
        if self._process and self._process.poll() is None:
            children = psutil.Process(self._process.pid).children
            self._sandbox.wait_for(children)
            children()[0].kill()
            self._process.wait()
        self._process = None

    def _bind(self, port):
        bound = self._new_socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", port))
        return bound
