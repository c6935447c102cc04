"""Starts the stand-in for DataSphere."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from . import rpc, web
from .cloud import Cloud

site = json.loads(Path("/etc/datasphere.json").read_text())
cloud, (api_port, storage_port) = Cloud(site), site["ports"]
server = grpc.server(ThreadPoolExecutor(128))
rpc.add_services(server, cloud)
server.add_insecure_port(f"127.0.0.1:{api_port}")
server.start()
web.serve(cloud, storage_port)
