"""A private machine: its own loopback network, mounts and processes, with Debian's unpacked packages over /usr.

Its first process is a `cat` on our pipe, so all that runs there ends with the tests, however they end.
"""

import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.launch import jobs
from tests.support import processes

TOOLS = processes.ROOT / ".cluster"
ADDRESS = "198.18.0.1"
"""On a device that leads nowhere. MooseFS, Slurm and Open MPI 4 want an address besides 127.0.0.1."""

_SET_UP = f"""
mount -t overlay overlay -o lowerdir={TOOLS}/debian/usr:/usr /usr
mount -t overlay overlay -o lowerdir={TOOLS}/debian/etc:/etc /etc
ip link set lo up; ip link add eth0 type veth peer name eth1; ip addr add {ADDRESS}/24 dev eth0
ip link set eth0 up; ip link set eth1 up
echo head > /proc/sys/kernel/hostname
echo '127.0.0.1 localhost head' > $0/hosts; mount --bind $0/hosts /etc/hosts
echo ready; cat
"""


class Machine:
    def __init__(self, holder, folder):
        self.folder = folder
        self.environment = {}
        spaces = [f"--{kind}=/proc/{holder.pid}/ns/{name}" for kind, name in _SPACES.items()]
        self._enter = ["nsenter", *spaces]
        self._servers = []

    def command(self, script, cwd=None):
        return [*self._enter, "bash", "-ec", f"cd {cwd or self.folder}; {script}"]

    def run(self, script, cwd=None, check=True, **environment):
        """The output of a shell script."""
        return processes.run(self.command(script, cwd), check=check, **self.environment | environment)[1]

    def job(self, script, cwd=None, **environment):
        return jobs.Job(self.command(script, cwd), **self.environment | environment)

    def serve(self, script):
        self._servers.append(self.job(script))

    def wait_until(self, script):
        """Until a shell script succeeds."""
        deadline_s = time.monotonic() + jobs.PATIENCE_S
        while processes.run(self.command(script), check=False, **self.environment)[0]:
            assert time.monotonic() < deadline_s, "".join([script, *(each.output[-2000:] for each in self._servers)])
            time.sleep(0.2)


_SPACES = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}


@contextmanager
def private_machine(folder, *programs):
    """Skips the test if the machine can't be made, or lacks one of `programs`."""
    command = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "bash", "-ec", _SET_UP, folder], **pipes) as holder:
        if (said := holder.stdout.readline()) != "ready\n":
            pytest.skip(f"needs the right to make namespaces, and `make test-cluster`'s packages: {said}")
        machine = Machine(holder, folder)
        for program in programs:
            if not machine.run(f"command -v {program}", check=False):
                pytest.skip(f"`make test-cluster` could not install {program}")
        yield machine
