"""datasphere_client.py PACKAGES ADDRESS ARGUMENTS...: Yandex's client, led to a stand-in.

The client has no setting for its endpoint, and ends each command by asking PyPI for news.
"""

import site
import sys


def stay_on_loopback(event, arguments):
    host = {"socket.connect": lambda: arguments[1][0], "socket.getaddrinfo": lambda: arguments[0]}
    if event in host and host[event]() != "127.0.0.1":
        raise RuntimeError(f"The client tried to reach {host[event]()}.")


def main(packages, address, *arguments):
    sys.addaudithook(stay_on_loopback)
    site.addsitedir(packages)
    import datasphere.channel
    import datasphere.client
    import datasphere.main
    import grpc

    def no_other_channel(endpoint, *_, **__):
        raise RuntimeError(f"The client tried to reach {endpoint}.")

    grpc.secure_channel = no_other_channel
    datasphere.channel._get_channel = lambda *_: grpc.insecure_channel(address)
    datasphere.main.check_package_version = lambda: None
    datasphere.client.operation_check_interval_seconds = 0.2
    datasphere.client.log_read_interval_seconds = 0.2
    sys.argv = ["datasphere", *arguments]
    datasphere.main.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
