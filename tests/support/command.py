"""The relume command in the test's own process, and small runs for it to work on."""

import inspect
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typer.testing import CliRunner

import relume
from relume._cli import app
from tests.support.ranks import run_ranks

ROWS, COLUMNS = 96, 60
# Before Click 8.2, the two streams are mixed by default.
RUNNER = CliRunner(mix_stderr=False) if "mix_stderr" in inspect.signature(CliRunner).parameters else CliRunner()


class Answer(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: 1 / 0)


def relume_(*arguments, code=0):
    """Run a verb, and check its exit code. An exception, which a user would see as a traceback, is raised."""
    result = RUNNER.invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert code is None or result.exit_code == code, result.output
    return Answer(result.exit_code, result.stdout, result.stderr)


def field(step):
    return np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS) + step


def _block(group, axis):
    shape, offset = [ROWS, COLUMNS], [0, 0]
    shape[axis] //= group.size
    offset[axis] = shape[axis] * group.rank
    return offset, tuple(slice(at, at + length) for at, length in zip(offset, shape, strict=True))


def make_run(root, nodes=4, steps=(1, 2), axis=0, **options):
    """Save `field(step)`, sharded over one rank a node. Returns the pattern of the nodes' folders."""
    pattern = str(Path(root, "{node}"))

    def body(group):
        offset, index = _block(group, axis)
        local, stats = field(0)[index].copy(), {"seen": 0}
        with relume.Checkpointer(pattern, group=group, node=f"n{group.rank}", **{"keep": None, **options}) as ckpt:
            ckpt.track(field=relume.Shard(local, offset=offset, shape=(ROWS, COLUMNS)), stats=stats)
            ckpt.resume()
            for step in steps:
                local[...], stats["seen"] = field(step)[index], 10 * step
                ckpt.save(step, metrics={"loss": 1 / step}, wait=True)

    run_ranks(nodes, body)
    return pattern


def resumed_step(pattern, nodes):
    """The step that a job on the nodes with these numbers resumes, once its values are seen to be right."""

    def body(group):
        offset, index = _block(group, 0)
        local = np.zeros_like(field(0)[index])
        with relume.Checkpointer(pattern, group=group, node=f"n{nodes[group.rank]}", keep=None) as ckpt:
            ckpt.track(field=relume.Shard(local, offset=offset, shape=(ROWS, COLUMNS)), stats={})
            step = ckpt.resume()
        assert np.array_equal(local, field(step)[index])
        return step

    return run_ranks(len(nodes), body)[0]


def save_alone(folder, step=1, metrics=None, tag=None, **objects):
    with relume.Checkpointer(folder, keep=None) as ckpt:
        ckpt.track(**objects)
        ckpt.save(step, metrics=metrics, tag=tag)
    return folder


def reporting_run(folder, total, metrics, **options):
    """A run that reports `metrics(step)` in each step, and whose state is the same whatever those are."""
    with relume.Checkpointer(folder, **options) as ckpt:
        ckpt.track(state={"weights": np.zeros(2)})
        for step in ckpt.steps(total):
            ckpt.report(**metrics(step))
    return folder


def newest(root, pattern):
    """The newest checkpoint's file that matches, on any node."""
    return max(Path(root).rglob(pattern), key=lambda path: (path.parent.name, path.name))


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}
