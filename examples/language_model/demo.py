"""Kills a training job, erases its nodes' disks, and checks that it goes on from the bits it had.

Each "node" is one rank of train.py under torchrun, with a folder that no other rank uses. The ranks use
this machine's GPUs if it has any, and share them if it has too few.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")
STEPS, EXTRA_STEPS, EVERY = 40, 10, 10


@dataclass
class Attempt:
    """What one launch printed."""

    output: list[str] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)
    steps: dict[int, str] = field(default_factory=dict)
    """Each step's data position, token count and loss."""
    starts: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)
    """Each rank's hash of its live state."""

    def read(self, line: str) -> None:
        self.output.append(line)
        if found := re.fullmatch(r"rank \d+ of \d+ is process (\d+)", line):
            self.pids.append(int(found[1]))
        elif found := re.fullmatch(r"rank \d+ runs on (\S+)", line):
            self.devices.add(found[1])
        elif found := re.fullmatch(r"step (\d+) (.*)", line):
            self.steps[int(found[1])] = found[2]
        elif found := re.fullmatch(r"rank \d+ (starts|ends) after step \d+ with state (\w+)", line):
            (self.starts if found[1] == "starts" else self.ends).append(found[2])


def command(run: Path, nodes: list[str], steps: int) -> list[str]:
    train = [sys.executable, str(TRAIN), str(run / "{node}"), f"--steps={steps}", f"--every={EVERY}"]
    # On a cluster a node is known by its host name. Here rank n takes the nth of `nodes`.
    as_node = f'shift "$RANK"; RELUME_NODE="$1" exec {shlex.join(train)}'
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *loopback, f"--nproc-per-node={len(nodes)}"]
    return [*torchrun, "--no-python", "sh", "-c", as_node, "sh", *nodes]


def launch(run: Path, nodes: list[str], steps: int, *, kill_after: int | None = None, quiet: bool = False) -> Attempt:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    attempt = Attempt()
    with subprocess.Popen(
        command(run, nodes, steps), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as launcher:
        try:
            for line in launcher.stdout or ():
                attempt.read(line.rstrip())
                if line.startswith("relume:") and not quiet:
                    print("   |", line.rstrip().replace(f"{run.parent}{os.sep}", ""))
                if kill_after in attempt.steps:
                    for pid in (launcher.pid, *attempt.pids):
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                    kill_after = None
        except BaseException:
            launcher.terminate()  # torchrun passes it on
            raise
    if launcher.returncode not in (0, -signal.SIGKILL) or not attempt.steps:
        sys.exit("\n".join([*attempt.output, f"FAILED: the job ended with code {launcher.returncode}"]))
    last = max(attempt.steps)
    ending = "then SIGKILL" if launcher.returncode else "to the end"
    print(f"   ran steps {min(attempt.steps)} to {last}, {ending} ({attempt.steps[last]})")
    return attempt


def check(is_true: bool, claim: str) -> None:
    if not is_true:
        sys.exit(f"FAILED: it is not so that {claim}")
    print(f"   ok: {claim}")


def tell(folder: Path, ranks: int) -> None:
    nodes, run = [f"node{rank}" for rank in range(ranks)], folder / "run"

    print(f"1. For reference, train for {STEPS} steps on {ranks} nodes with no interruption.")
    reference = launch(folder / "reference", nodes, STEPS, quiet=True)
    print(f"   on {', '.join(sorted(reference.devices))}")
    state = reference.ends[0]
    check(reference.ends == [state] * ranks and state not in reference.starts, f"all ranks end with state {state}")

    print("\n2. Train again in an empty folder, and kill every process mid-epoch.")
    # A save begins only when the one before it is committed, so by this step one is.
    killed = launch(run, nodes, STEPS, kill_after=2 * EVERY + 3)
    check(not killed.ends and max(killed.steps) < STEPS, "the job died before its end")

    print(f"\n3. Erase the disk of {nodes[1]}, and run the same command.")
    shutil.rmtree(run / nodes[1])
    resumed = launch(run, nodes, STEPS)
    saved = min(resumed.steps) - 1
    check(EVERY <= saved <= max(killed.steps) and saved % EVERY == 0, f"it went on from the checkpoint of step {saved}")
    check(
        resumed.steps == {step: line for step, line in reference.steps.items() if step > saved},
        "every step had the reference's data position and loss",
    )
    check(resumed.ends == reference.ends, f"all ranks end with state {state}: the reference's, bit for bit")

    print(f"\n4. Lose {nodes[0]} for good, and train {EXTRA_STEPS} more steps on the {ranks - 1} nodes that are left.")
    shutil.rmtree(run / nodes[0])
    shrunk = launch(run, nodes[1:], STEPS + EXTRA_STEPS)
    check(shrunk.starts == [state] * (ranks - 1), f"all ranks start with state {state}, bit for bit")
    check(list(shrunk.steps) == [*range(STEPS + 1, STEPS + EXTRA_STEPS + 1)], f"it went on at step {STEPS + 1}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, choices=range(3, 9), help="nodes at the start, one rank each")
    ranks = parser.parse_args().ranks
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    start_s = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="relume-demo-") as folder:
        tell(Path(folder), ranks)
    print(f"\nAll checks passed in {time.monotonic() - start_s:.0f} s.")
    print('"state" is a hash of the live weights, buffers, optimizer moments and learning rate.')


if __name__ == "__main__":
    main()
