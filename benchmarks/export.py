"""The memory that `relume export` takes for one large array: python -m benchmarks.export [GIB]"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SAVE = """
import sys, numpy, relume
with relume.Checkpointer(sys.argv[1], background=False) as ckpt:
    ckpt.track(field=numpy.arange(int(float(sys.argv[2]) * 2**27)))
    ckpt.save(1)
"""


def _peak_mib(*command: object) -> float:
    child = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return usage.ru_maxrss / 1024


def main(gib: str = "4") -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        run = Path(folder) / "run"
        # In a process of its own, since a child's peak starts at its parent's.
        subprocess.run([sys.executable, "-c", _SAVE, run, gib], check=True)
        for suffix in (".safetensors", ".h5", ".npz"):
            target = run.with_suffix(suffix)
            peak = _peak_mib(Path(sys.executable).with_name("relume"), "export", run, "-o", target)
            print(f"{gib} GiB to {suffix}: {peak:.0f} MiB")
            target.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
