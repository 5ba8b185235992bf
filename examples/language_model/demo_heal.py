"""One torchrun command meets a killed rank, a hung rank and a NaN, and ends on the bits of a run with no faults."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from demo import Attempt, check

RANKS, STEPS, WATCHDOG_S = 3, 80, 5
PLAN = {25: (1, "kill"), 45: (2, "hang"), 67: (1, "nan")}


def launch(folder: Path, plan: dict[int, tuple[int, str]], *options: str) -> Attempt:
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(plan))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"FAULTS": str(folder), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).with_name("saboteur.py")), str(folder / "{node}"), f"--steps={STEPS}", "--every=10"]
    attempt, pipes = Attempt(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *options], env=os.environ | environment, **pipes) as launcher:
        for line in launcher.stdout:
            attempt.read(line.rstrip())
            if plan and line.startswith(("relume: resumed", "relume: watchdog", "relume: guard")):
                print("   |", line.rstrip().replace(f"{folder}{os.sep}", ""))
    if launcher.returncode:
        sys.exit("\n".join([*attempt.output, f"FAILED: the job ended with code {launcher.returncode}"]))
    return attempt


def tell(folder: Path) -> None:
    print(f"1. For reference, train for {STEPS} steps on {RANKS} nodes, with no fault, no watchdog and no guard.")
    reference = launch(folder / "reference", {})
    check(reference.ends == reference.ends[:1] * RANKS, f"all ranks end with state {reference.ends[0]}")

    faults = ", ".join(f"a {fault} on rank {rank} in step {step}" for step, (rank, fault) in PLAN.items())
    print(f"\n2. Train again with {faults}. Nobody helps.")
    healed = launch(folder / "run", PLAN, f"--watchdog={WATCHDOG_S}s", "--guard")
    check(healed.ends == reference.ends, f"all ranks end with state {reference.ends[0]}: the reference's, bit for bit")

    print("\n3. relume stats\n")
    stats = [sys.executable, "-m", "relume", "stats", str(folder / "run" / "{node}")]
    subprocess.run(stats, check=True)
    summary = json.loads(subprocess.check_output([*stats, "--json"]))
    named = [(each["kind"], each["nodes"]) for each in summary["incidents"] if each["kind"] != "rollback"]
    print()
    check(named == [("failure", ["node1"]), ("hang", ["node2"]), ("glitch", ["node1"])], "each fault's node is named")
    (hang,) = (each for each in summary["timeline"] if each["kind"] == "hangs")
    restarts = [each for each in summary["timeline"] if each["kind"] == "restarts" and each["start"] >= hang["start"]]
    cost_s = restarts[-1]["end"] - hang["start"]
    print(f"   The hang cost {cost_s:.0f} s until the resume, with a limit of {WATCHDOG_S} s.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(prefix="relume-demo-") as scratch:
        tell(Path(scratch))
