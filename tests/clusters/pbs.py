"""Stand-ins for OpenPBS, which has no package, behind the SSH host. Their code is in far/pbs."""

from typing import ClassVar

from .filesystem import FAR_PROGRAMS, UID, USER
from .host import Host

_COMMANDS = ["pbsdsh", "pbsnodes", "qdel", "qstat", "qsub"]
# Not PYTHONPATH, which `qsub -V` would pass on to the job.
_LAUNCHER = """\
#!/usr/bin/python3 -IS
import runpy, sys
sys.path.insert(0, "{folder}")
sys.argv.insert(1, "{name}")
runpy.run_module("pbs", run_name="__main__")
"""


class Pbs(Host):
    type = "pbs"
    hostname = "pbshost"
    test_settings: ClassVar = {"poll": "0.5s"}

    def prepare(self):
        super().prepare()
        for name in (*_COMMANDS, "server"):
            launcher = _LAUNCHER.format(folder=FAR_PROGRAMS, name=name)
            self.files.write(f"/opt/pbs/bin/{name}", launcher, mode=0o755)
        for folder in ("/var/spool/pbs", f"/scratch/{USER}"):
            self.files.make_folder(folder, owner=UID)
        self.log_calls("/opt/pbs/bin", _COMMANDS)

    def start(self):
        self.sandbox.start("pbs", ["/opt/pbs/bin/server"], as_root=False)
        super().start()
        self.sandbox.wait_for(lambda: not self.run_as_root("qstat", check=False).returncode, "pbs")
