"""Unchanged files are written once."""

import shutil

import numpy as np
import pytest
import torch

import relume
from relume._format.sizes import sizes
from tests.support.faults import flip
from tests.support.ranks import run_ranks


def stored(folder):
    """The size of every data file, by what no rewrite would leave the same."""
    files = [path for path in folder.rglob("*") if path.is_file() and "data" in path.relative_to(folder).parts]
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns): path.stat().st_size for path in files}


def adapter(rank=0):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20))).requires_grad_(False)
    model[-1].requires_grad_(True)
    for number, parameter in enumerate(model.parameters()):
        parameter.data.fill_(number + rank / 10)
    return model


@pytest.mark.parametrize("redundancy", ["none", "xor:3", "partner:2"])
def test_later_saves_write_a_tenth_of_the_first(tmp_path, redundancy):
    def job(step, size=3):
        def body(group):
            model = adapter(group.rank)
            options = {"node": str(group.rank), "redundancy": redundancy, "archive": tmp_path / "far"}
            with relume.Checkpointer(tmp_path / "run/{node}", group=group, **options) as ckpt:
                ckpt.track(model=model)
                ckpt.resume()
                grown = []
                for number in step:
                    before = stored(tmp_path / "run")
                    ckpt.wait()
                    model[-1].bias.data += 1
                    ckpt.save(number, wait=True)
                    grown.append(sum(size for key, size in stored(tmp_path / "run").items() if key not in before))
            return grown, model[-1].bias[0].item()

        return run_ranks(size, body)[0]

    grown, _ = job(range(1, 6))
    assert max(grown[1:]) <= grown[0] / 10
    assert len(list(tmp_path.glob("far/data/*/*frozen*"))) == 3
    shutil.move(shutil.copytree(tmp_path / "run", tmp_path / "copy"), tmp_path / "moved")
    if redundancy != "none":
        shutil.rmtree(tmp_path / "moved/1")
    for location in (tmp_path / "moved/{node}", tmp_path / "far"):
        weights = relume.open(location, reduce={"model": list})["model"]["3.weight"]
        assert [each[0, 0].item() for each in weights] == pytest.approx([6, 6.1, 6.2])
    assert job([6])[1] == 39 + 6
    assert len(list(tmp_path.glob("run/*/data/*/*frozen.safetensors"))) == 3


def test_one_changed_bit_is_a_new_file_and_the_old_one_goes_when_unused(tmp_path):
    mesh = np.zeros(2_000_000)
    with relume.Checkpointer(tmp_path, background=False) as ckpt:
        ckpt.track(mesh=mesh)
        counts = []
        for step in range(1, 6):
            mesh[-1] = -0.0 if step >= 3 else 0.0
            ckpt.save(step)
            counts.append(len(list(tmp_path.glob("data/*/*large*"))))
            assert np.signbit(relume.open(tmp_path)["mesh"][-1]) == (step >= 3)
    assert counts == [1, 1, 2, 1, 1]


@pytest.mark.filterwarnings("ignore:the archive is slower")
def test_a_damaged_shared_file_is_found_and_written_again(tmp_path):
    import queue

    mesh, events = np.arange(1_000_000.0), queue.SimpleQueue()
    with relume.Checkpointer(tmp_path / "run", archive=tmp_path / "far", on_event=events.put) as ckpt:
        ckpt.track(mesh=mesh)
        with pytest.warns(relume.CheckpointWarning, match="written again"):
            for step in range(sizes.recheck_every + 1):
                ckpt.save(step)
                while events.get(timeout=60)["event"] != "archive":
                    pass
                for path in tmp_path.glob("*/data/*/*large*") if step == 1 else ():
                    flip(path)
    for place in ("run", "far"):
        assert all(np.array_equal(each["mesh"], mesh) for each in relume.checkpoints(tmp_path / place))
