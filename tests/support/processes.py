"""Real processes: torch ranks forked from a warm server, and commands under real launchers."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent

_context = multiprocessing.get_context("forkserver")
_TORCH = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "torchmetrics")
_context.set_forkserver_preload([*_TORCH, "pytest", "relume.checkpointer", "relume._state.handlers.torch.kinds"])


def _rank_main(folder, rank, size, body, arguments):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if size:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    try:
        result = True, body(*arguments)
    except BaseException:
        result = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    if not result[0]:
        os._exit(1)
    if size and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def torch_ranks(size, body, *arguments):
    """Each rank's result of the module-level `body(*arguments)`, in fresh processes on gloo.

    Size 0 is one process with no group.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_rank_main, args=(folder, rank, size, body, arguments)) for rank in range(size or 1)
        ]
        try:
            for process in ranks:
                process.start()
            waiting = ranks
            while waiting and not any(process.exitcode for process in ranks):
                multiprocessing.connection.wait([process.sentinel for process in waiting])
                waiting = [process for process in waiting if process.exitcode is None]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        paths = [Path(folder, str(rank)) for rank in range(len(ranks))]
        results = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
    assert all(passed for passed, _ in results), "\n".join(text for passed, text in results if not passed)
    assert len(results) == len(ranks), f"exit codes {[process.exitcode for process in ranks]}"
    return [value for _, value in results]


def torchrun(size, *options):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(BIN / "torchrun"), *loopback, f"--nproc-per-node={size}", *options]


def mpiexec(size):
    return [str(BIN / "mpiexec"), "-n", str(size), sys.executable]


def environment(**extra):
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return {**os.environ, **quiet, **path, **{name: str(value) for name, value in extra.items()}}


def start(command, cwd=None, **extra):
    """Start a command, with both outputs in `.stdout`. Keyword arguments go into its environment."""
    return subprocess.Popen(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=environment(**extra),
    )


def kill_tree(process):
    """SIGKILL a started command and all its descendants, which launchers put in sessions of their own."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            parent.suspend()
            for each in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    process.wait()


def run(command, cwd=None, check=True, **extra):
    """Run a command to its end. Returns its exit code and output."""
    process = start(command, cwd, **extra)
    try:
        output, _ = process.communicate(timeout=360)
    finally:
        kill_tree(process)
    assert not check or process.returncode == 0, output
    return process.returncode, output
