import json
import socket

import pytest

import relume
from tests.frameworks.warm import read_steps
from tests.stacks.released import unpack
from tests.support.processes import ROOT, mpiexec, run

TRAIN = "jax_jobs.linen_train"


def test_a_train_state_is_exact_and_comes_back_on_other_devices(check_exact, launch, tmp_path):
    [whole] = check_exact(TRAIN, [(3, 2)], devices=2)
    assert whole["warnings"] == [] and whole["block"] == [6, 6]
    [other] = launch(TRAIN, tmp_path / "cut", devices=3, seed=5).finished
    assert other == whole | {"block": [6, 4]}


def test_nnx_objects_are_exact(check_exact):
    assert check_exact("jax_jobs.nnx_train", [(3, 2)])[0]["warnings"] == []


def test_kinds_of_arrays_and_of_mistakes(launch, tmp_path):
    [found] = launch("jax_jobs.kinds", tmp_path).finished
    assert (found["weak"], found["is_free"], found["keys"], found["empty"]) == ("bfloat16", True, True, [0, 2])
    assert found["cut"] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]] and found["read"] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert found["node"] == [1.5, 1.5] and found["static"] == [
        "state/node keeps its static fields [2], where the checkpoint had [1]. "
        "To go on as before, put the old ones back in the script."
    ]
    assert found["code"] == [-1.5, -1.5]
    assert found["old"] == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]
    [rebound] = found["rebound"]
    assert "no longer refers to the tracked object 'params'" in rebound
    errors = {
        "no node": "a Labelled, which only the script can make",
        "bare": "Keep it in a dict",
        "wide": "jax_enable_x64",
        "more": "model/more is not in the checkpoint",
        "wider": "model/first.kernel is float32[4, 7] here, and float32[4, 6] in the checkpoint",
        "nested": "state/node/value/inner/new is not in the checkpoint",
        "donated": "has been donated",
    }
    for name, text in errors.items():
        assert text in found[name]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("job", ["linen", "nnx"])
def test_a_run_of_a_release_is_loaded_whole(launch, tmp_path, job, version):
    expected = unpack(job, tmp_path, version)
    assert launch(f"jax_jobs.{job}_train", tmp_path).finished == expected


def test_a_run_of_format_1_goes_on_as_its_whole_run_did(launch, tmp_path):
    expected = unpack("jax", tmp_path, 1)
    assert launch("jax_jobs.plain_arrays", tmp_path).finished == expected
    assert read_steps(tmp_path) == [3, 4]


def test_a_resume_leaves_the_first_parameters_that_a_script_keeps(launch, tmp_path):
    for total in (1, 2, 4):
        [found] = launch("jax_jobs.with_reference", tmp_path, total=total).finished
        assert found == [[each] * 2 for each in (1, 1 - total / 2, 1 + total, total)]


def test_the_manual(launch, tmp_path):
    assert launch("jax_jobs.manual_page", tmp_path).finished == [100]


def launched(folder, **arguments):
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = ["-m", "tests.stacks.jax_jobs", port, json.dumps(arguments)]
    code, output = run([*mpiexec(2), *program], folder, check=False, PYTHONPATH=f"{ROOT}:{ROOT / 'src'}")
    return output if code else json.loads((folder / "0.json").read_text())


def test_two_processes(launch, tmp_path):
    whole = launched(tmp_path / "whole")
    assert whole["warnings"] == [] and whole["block"] == [6, 6]
    assert isinstance(launched(tmp_path / "cut", kill=(3, 2)), str)
    assert launched(tmp_path / "cut") == whole and read_steps(tmp_path / "cut") == [3, 4, 5, 6]
    # The table of 1.2 MB is on both, and each has written half.
    newest = max((tmp_path / "cut/run/data").iterdir())
    assert sum(each.stat().st_size for each in newest.rglob("*")) == pytest.approx(1.2e6, rel=0.1)
    assert relume.open(tmp_path / "cut/run").step == 6
    assert launch(TRAIN, tmp_path / "cut", devices=3, seed=5).finished == [whole | {"block": [6, 4]}]


def test_two_processes_with_no_group_are_refused(tmp_path):
    assert "one of JAX's 2" in launched(tmp_path, has_group=False)
