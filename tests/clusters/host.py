"""A machine that is reached with SSH, through a jump host."""

import secrets
import signal
import subprocess
from contextlib import suppress
from typing import ClassVar

import psutil

from .cluster import Cluster
from .filesystem import USER
from .forwarder import Forwarder
from .programs import system_program
from .sandbox import SESSION, USER_PATH

PORT, SECOND_FACTOR_PORT, JUMP_PORT = 22, 23, 24

_SERVER = """\
HostKey /etc/ssh/host_key
AuthorizedKeysFile /etc/ssh/user_key.pub
PidFile none
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitRootLogin no
PrintMotd no
MaxStartups 100
LogLevel VERBOSE
# The default exchange costs a good part of a second of CPU time.
KexAlgorithms curve25519-sha256
"""
_FAR_SERVER = f"""\
ListenAddress 127.0.0.1:{PORT}
ListenAddress 127.0.0.1:{SECOND_FACTOR_PORT}
Subsystem sftp internal-sftp
SetEnv PATH={USER_PATH} {" ".join(f"{name}={value}" for name, value in SESSION.items())}
Match LocalPort {SECOND_FACTOR_PORT}
  PasswordAuthentication yes
  AuthenticationMethods publickey,password
"""
_CLIENT = """\
Host {cluster.alias}
  Port {port}
  ProxyJump jump
Host {cluster.second_factor_alias}
  Port {second_factor_port}
  ProxyJump jump
Host jump
  Port {jump_port}
Host {cluster.alias} {cluster.second_factor_alias} jump
  HostName 127.0.0.1
  User {user}
  IdentityFile {key}
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {known_hosts}
  StrictHostKeyChecking yes
  UpdateHostKeys no
"""


class Host(Cluster):
    type = "host"
    test_settings: ClassVar = {"cpus": 2, "gpu-ids": ["0"]}
    alias = "far"
    second_factor_alias = "far-second-factor"

    def prepare(self):
        self._sshd = system_program("sshd", "openssh-server")
        self._server = None
        self.ssh_log = self.sandbox.log("sshd")
        self.files.make_folder("/run/sshd")
        self.files.write("/etc/ssh/sshd.conf", _SERVER + _FAR_SERVER)
        self.files.write("/etc/ssh/jump.conf", f"{_SERVER}ListenAddress 127.0.0.1:{JUMP_PORT}\n")
        self._host_key = _make_key(self.files.path("/etc/ssh/host_key"))
        self.files.write("/etc/ssh/user_key.pub", _make_key(self.sandbox.folder / "key"))
        self.password = secrets.token_hex(8)
        hashing = [system_program("openssl", "openssl"), "passwd", "-6", "-stdin"]
        hashed = subprocess.check_output(hashing, input=self.password, text=True).strip()
        self.files.write("/etc/shadow", f"{USER}:{hashed}:::::::\n", mode=0o600)

    def start(self):
        self._start_sshd("jump", JUMP_PORT)
        self.restore_link()
        forwarder = self.cleanup.enter_context(Forwarder(self.sandbox, JUMP_PORT))
        folder = self.sandbox.folder
        names = f"127.0.0.1,[127.0.0.1]:{SECOND_FACTOR_PORT},[127.0.0.1]:{forwarder.port}"
        (folder / "known_hosts").write_text(f"{names} {self._host_key}")
        settings = _CLIENT.format(
            cluster=self,
            port=PORT,
            second_factor_port=SECOND_FACTOR_PORT,
            jump_port=forwarder.port,
            user=USER,
            key=folder / "key",
            known_hosts=folder / "known_hosts",
        )
        (config := folder / "ssh_config").write_text(settings)
        self.backend = {"type": self.type, "ssh": self.alias, "ssh-config": str(config)}

    def cut_link(self):
        """Kill sshd and its connections. What they started only loses its input and output."""
        if not self._server:
            return
        (listener,) = psutil.Process(self._server.pid).children()
        # Stopped first, so that it accepts nothing between the listing and the killing.
        listener.suspend()
        for process in [*listener.children(recursive=True), listener]:
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()
        # nsenter stops itself when its child stops.
        self.sandbox.wait_for(self._server_has_ended)
        self._server = None

    def restore_link(self):
        if not self._server:
            self._server = self._start_sshd("sshd", PORT, SECOND_FACTOR_PORT)

    def _server_has_ended(self):
        self._server.send_signal(signal.SIGCONT)
        return self._server.poll() is not None

    def _start_sshd(self, name, *ports):
        options = ["-D", "-f", f"/etc/ssh/{name}.conf", "-E", f"/var/log/{name}.log"]
        server = self.sandbox.start(name, [self._sshd, *options])
        self.sandbox.wait_for(lambda: all(map(self.sandbox.is_listening, ports)), name)
        return server


def _make_key(path):
    keygen = system_program("ssh-keygen", "openssh-client")
    subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()
