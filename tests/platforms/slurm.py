"""A real Slurm cluster of one node on loopback, which shares nothing with the machine's own."""

import contextlib
import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.commands import until

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10  # A requeued job waits for so long.
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


class Cluster:
    """Commands reach it through the variables in `environment`, and all that it starts inherits them."""

    def __init__(self):
        programs = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")
        if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
            pytest.fail(f"No {missing[0]}. Install Debian's packages: slurmctld slurmd slurm-client munge")
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            pytest.fail("Slurm listens at the address of the host's name, which is not on loopback here.")
        self._folder = Path(tempfile.mkdtemp(prefix="slurm"))  # pytest's paths are too long for a socket.
        self.environment = {"SLURM_CONF": f"{self._folder}/slurm.conf", "CLUSTER_MARK": uuid.uuid4().hex}
        self._variables = {**os.environ, **self.environment, "PATH": _PATH}
        self._daemons = []

    def start(self):
        folder = self._folder
        (folder / "slurm.conf").write_text(
            _CONFIG.format(folder=folder, user=getpass.getuser(), ports=_free_ports())
        )
        (folder / "state").mkdir()
        (folder / "spool").mkdir()
        folder.chmod(0o755)  # munged wants its socket where all can reach it.
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        self._until((folder / "munge.socket").exists)
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D", "-N", "localhost")
        self._until(lambda: self.run("sinfo", "--noheader", "--format=%t", check=False) == "idle")

    def _daemon(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(command, env=self._variables, cwd=self._folder, **streams))

    def _until(self, condition):
        until(lambda: any(daemon.poll() is not None for daemon in self._daemons) or condition())
        for daemon in self._daemons:
            assert daemon.poll() is None, (self._folder / f"{daemon.args[0]}.log").read_text()

    def run(self, *command, check=True):
        variables = {**os.environ, **self.environment, "PATH": _PATH}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def jobs(self):
        """The ids of those that wait or run."""
        return self.run("squeue", "--noheader", "--array", "--format=%i").split()

    def processes(self):
        found, mark = psutil.process_iter(["environ"]), self.environment["CLUSTER_MARK"]
        marked = {p for p in found if (p.info["environ"] or {}).get("CLUSTER_MARK") == mark}
        return marked - {psutil.Process()}

    def addresses(self):
        """Where its daemons and its jobs listen."""
        found = set()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        return found

    def stop(self):
        try:
            if len(self._daemons) == 3 and (jobs := self.jobs()):
                self.run("scancel", *jobs)
                until(lambda: not self.jobs(), seconds=60)
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    daemon.wait(20)
            _, left = psutil.wait_procs(self.processes(), timeout=10)
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            shutil.rmtree(self._folder)
        assert not left
