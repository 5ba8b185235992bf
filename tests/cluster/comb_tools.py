"""Relume from a wheel in an environment of its own, and programs built on it as a user would build them."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.processes import ROOT

HERE = ROOT / "tests" / "cluster"
MPIS = ("mpich", "openmpi")
_SETTINGS = {
    "HYDRA_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_odls_base_sigkill_timeout": "0",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpi(name):
    home = ROOT / ".cluster" / name
    if not (home / "bin/mpicc").exists():
        pytest.skip(f"there is no {name} in .cluster; `make test-cluster` installs it")
    if not shutil.which("pkg-config", path=os.defpath):
        pytest.skip("there is no pkg-config")
    return home


def install_wheel(folder):
    """Returns the new environment's Python."""
    processes.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT])
    (wheel,) = folder.glob("*.whl")
    processes.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"])
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    processes.run([*pip, f"{wheel}[mpi,rs,cloud]"], folder, PYTHONPATH="")
    return python


class Toolchain:
    """One MPI with libcombined.so installed for it. Its commands see nothing of the test's environment."""

    def __init__(self, home, python, folder):
        self.home, self.python, self.folder = home, python, folder
        self.prefix = folder / "my prefix"
        self.relume("comb-install", "--prefix", self.prefix)
        found = self.run("pkg-config", "--cflags", "--libs", "combined", PKG_CONFIG_PATH=self.prefix / "lib/pkgconfig")
        self.flags = shlex.split(found)

    def run(self, *command, cwd=None, code=0, **extra):
        """Returns the output. A `code` of None stands for any failure."""
        places = {"PATH": f"{self.home}/bin:{os.defpath}", "HOME": self.folder, "TMPDIR": self.folder}
        environment = _SETTINGS | places | extra
        with subprocess.Popen(
            [str(each) for each in command],
            cwd=cwd or self.folder,
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                processes.kill_tree(process)
        assert process.returncode != 0 if code is None else process.returncode == code, output
        return output

    def relume(self, *arguments, **options):
        return self.run(self.python.with_name("relume"), *arguments, **options)

    def build(self, source, *flags, **options):
        program = self.folder / source.stem
        compiler = {".c": "mpicc", ".f90": "mpifort"}[source.suffix]
        if not program.exists():
            self.run(compiler, "-O2", "-Wall", "-Werror", source, "-o", program, *self.flags, *flags, **options)
        return program

    def launch(self, nodes, *command, **options):
        """One rank for each letter of `nodes`."""
        ranks = [word for node in nodes for word in (":", "-n", 1, "env", f"RELUME_NODE={node}", *command)]
        return self.run("mpiexec", *ranks[1:], **options)


def configure(folder, nodes, *lines):
    """An INI file, and a disk for each node."""
    for node in nodes:
        (folder / "disks" / node).mkdir(parents=True, exist_ok=True)
    (folder / "config.ini").write_text("\n".join([f"cp_path = {folder}/disks/{{node}}", *lines]))
    return folder / "config.ini"
