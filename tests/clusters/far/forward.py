"""forward.py DESCRIPTOR PORT: joins each connection to a listening socket to a loopback port.

The socket comes from another network namespace, which is how bytes cross between the two.
"""

import socket
import sys
from contextlib import suppress
from threading import Thread


def copy(source, target):
    try:
        while data := source.recv(1 << 18):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def join(client, port):
    with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = Thread(target=copy, args=(server, client))
        replies.start()
        copy(client, server)
        replies.join()


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    while True:
        Thread(target=join, args=(listener.accept()[0], int(sys.argv[2]))).start()
