"""What a sandbox's disk holds: the system's programs, and nothing of the caller's."""

import compileall
import os
import shutil
import stat
import sysconfig
from pathlib import Path

from .programs import PYTHON_NAME, made_once, system_python

USER, UID, HOME = "far", 61234, "/home/far"
FAR_PROGRAMS = "/opt/cluster"
TEST_ENVIRONMENT = "/opt/envs/test"

_SETTINGS = [
    "alternatives", "debian_version", "fonts", "ld.so.cache", "localtime", "mime.types",
    "os-release", "profile", "protocols", "services", "ssl/certs",
]  # fmt: skip
_DEVICES = {
    "null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9),
    "tty": (5, 0),
}  # fmt: skip
_DEVICE_LINKS = {
    "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx",
}  # fmt: skip
_LEFT_OUT = ["*jupyterlab_jobs*", "blake3", "blake3-*", "uv", "uv-*", "__editable__*"]


class Filesystem:
    """A folder that becomes the sandbox's `/`, and the mounts that go on top of it."""

    def __init__(self, root, hostname):
        self.root = root
        self.mounts = []
        self._add_system()
        self._add_devices()
        self._add_settings(hostname)
        for name in ("/tmp", "/var/tmp"):
            self.make_folder(name, mode=0o1777)
        for name in ("/run", "/var/log"):
            self.make_folder(name)
        self.link("/var/run", "/run")
        self.make_folder(HOME, mode=0o700, owner=UID)
        programs = Path(__file__).parent / "far"
        compileall.compile_dir(programs, quiet=2)  # The far user cannot write bytecode there.
        shutil.copytree(programs, self.path(FAR_PROGRAMS))

    def path(self, far_path):
        """Where the caller finds a far file, unless that file is under a mount."""
        return self.root / str(far_path).lstrip("/")

    def make_folder(self, far_path, mode=0o755, owner=0):
        path = self.path(far_path)
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(mode)
        os.chown(path, owner, owner)

    def write(self, far_path, text, mode=0o644):
        path = self._new(far_path)
        path.write_text(text)
        path.chmod(mode)
        return path

    def link(self, far_path, target):
        self._new(far_path).symlink_to(target)

    def make_device(self, far_path, major, minor):
        path = self._new(far_path)
        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
        path.chmod(0o666)

    def mount(self, how, far_path, *details):
        self.mounts.append([how, str(far_path), *map(str, details)])

    def show(self, folder):
        """Let the far side read one of this machine's folders, at the same path."""
        self.mount("read-only", folder, folder)

    def add_test_environment(self):
        """An interpreter with the tests' packages, but for those that the product must bring."""
        packages, holes = Path(sysconfig.get_path("purelib")), self.root.parent / "holes"
        left_out = {path for pattern in _LEFT_OUT for path in packages.glob(pattern)}
        holes.mkdir()
        for path in left_out:
            # In an overlay, device 0:0 hides the entry of that name in the layer below.
            os.mknod(holes / path.name, stat.S_IFCHR, 0)
        far_packages = f"{TEST_ENVIRONMENT}/lib/{PYTHON_NAME}/site-packages"
        self.mount("new", far_packages, "overlay", f"lowerdir={holes}:{packages}")
        if (lab := Path(sysconfig.get_path("data"), "share/jupyter/lab")).is_dir():
            self.mount("read-only", f"{TEST_ENVIRONMENT}/share/jupyter/lab", lab)
        self.write(
            f"{TEST_ENVIRONMENT}/pyvenv.cfg",
            f"home = {system_python().parent}\ninclude-system-site-packages = false\n",
        )
        for name in ("python", "python3"):
            self.link(f"{TEST_ENVIRONMENT}/bin/{name}", system_python())
        return f"{TEST_ENVIRONMENT}/bin/python"

    def add_bytecode_cache(self):
        """Let every Python here reuse what any sandbox has compiled. See far/sitecustomize.py."""
        self.link(f"/etc/{PYTHON_NAME}/sitecustomize.py", f"{FAR_PROGRAMS}/sitecustomize.py")
        cache = made_once(f"bytecode-{PYTHON_NAME}", lambda _folder: None)
        self.mount("as-user", "/var/cache/bytecode", cache, UID)

    def _new(self, far_path):
        path = self.path(far_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _add_system(self):
        self.show("/usr")
        for path in map(Path, ("/bin", "/sbin", "/lib", "/lib64")):
            if path.is_symlink():
                self.link(path, path.readlink())
            elif path.exists():
                self.show(path)
        # The mount on /usr would hide the sandbox's own /usr/local, so that lives elsewhere.
        self.make_folder("/opt/local/bin")
        self.mount("read-only", "/usr/local", self.path("/opt/local"))
        if Path(packages := "/usr/lib/python3/dist-packages").exists():
            self.mount("new", packages, "tmpfs", "ro,mode=755")
        self.mount("new", "/proc", "proc")
        self.mount("new", "/sys", "sysfs")
        self.mount("folder", "/sys/fs/cgroup", "/sys/fs/cgroup")  # slurmd dies without it.

    def _add_devices(self):
        for name, numbers in _DEVICES.items():
            self.make_device(f"/dev/{name}", *numbers)
        for name, target in _DEVICE_LINKS.items():
            self.link(f"/dev/{name}", target)
        self.mount("new", "/dev/pts", "devpts", "newinstance,ptmxmode=666,mode=620")
        self.mount("new", "/dev/shm", "tmpfs", "mode=1777")

    def _add_settings(self, hostname):
        for path in (Path("/etc", name) for name in _SETTINGS):
            if path.is_dir():
                self.show(path)
            elif path.exists():
                shutil.copy(path, self._new(path))
        self.write(
            "/etc/passwd",
            "root:x:0:0::/:/bin/sh\n"
            "sshd:x:100:65534::/run/sshd:/bin/false\n"
            "nobody:x:65534:65534::/:/bin/false\n"
            f"{USER}:x:{UID}:{UID}::{HOME}:/bin/bash\n",
        )
        self.write("/etc/group", f"root:x:0:\ntty:x:5:\nnogroup:x:65534:\n{USER}:x:{UID}:\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost\n127.0.0.1 {hostname}\n")
        self.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        self.write("/etc/resolv.conf", "")
