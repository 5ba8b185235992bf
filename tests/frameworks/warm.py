"""Fresh ranks, forked from one process that has imported the frameworks. That import takes many seconds."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import ROOT, environment, kill_tree

_JOBS = ("lightning", "lightning_resume", "transformers", "healing", "released")
_MODULES = [f"tests.frameworks.{each}_jobs" for each in _JOBS]


@dataclass
class Outcome:
    codes: list
    results: list
    output: str

    @property
    def finished(self):
        assert not any(self.codes), self.output
        return self.results


def read_steps(folder):
    """The steps that the last launch in `folder` ran."""
    return [int(line) for line in (folder / "steps").read_text().split()]


class Warm:
    def __init__(self, folder, modules=_MODULES):
        self._folder, self._modules = folder, modules
        self._count = 0
        self._start()

    def _start(self):
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.frameworks.warm", *self._modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment(CUDA_VISIBLE_DEVICES=""),
        )

    def __call__(self, function, cwd, ranks=1, **arguments):
        """Run "module.function" on each rank, in the folder `cwd`."""
        self._count += 1
        scratch = self._folder / str(self._count)
        scratch.mkdir()
        Path(cwd).mkdir(exist_ok=True)
        print(json.dumps([function, str(cwd), ranks, arguments, str(scratch)]), file=self._server.stdin, flush=True)
        try:
            codes = json.loads(self._server.stdout.readline())
        except BaseException:  # a launch that hangs must not take the later tests with it
            kill_tree(self._server)
            self.close()
            self._start()
            raise
        paths = [scratch / f"{rank}.json" for rank in range(ranks)]
        results = [json.loads(path.read_text()) if path.exists() else None for path in paths]
        return Outcome(codes, results, (scratch / "output").read_text())

    def close(self):
        self._server.communicate()


def _rank(function, cwd, ranks, arguments, scratch, rank):
    import torch.distributed as dist

    output = os.open(f"{scratch}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    module, name = function.split(".")
    body = getattr(next(sys.modules[each] for each in sys.argv[1:] if each.endswith(f".{module}")), name)
    os.chdir(cwd)
    if ranks > 1:  # what torchrun would set
        place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        meeting = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
        os.environ.update({name: str(value) for name, value in (place | meeting).items()})
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=ranks)
    Path(scratch, f"{rank}.json").write_text(json.dumps(body(**arguments)))
    if ranks > 1:
        dist.barrier()


def _fork(request, rank):
    if pid := os.fork():
        return pid
    code = 1
    try:
        _rank(*request, rank)
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        codes = {_fork(request, rank): None for rank in range(request[2])}
        while None in codes.values():
            pid, status = os.wait()
            codes[pid] = os.waitstatus_to_exitcode(status)
            if codes[pid] not in (0, 75):  # as a launcher does
                for other in [each for each, code in codes.items() if code is None]:
                    os.kill(other, signal.SIGKILL)
        print(json.dumps(list(codes.values())), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
    os._exit(0)
