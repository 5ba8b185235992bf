"""Files that a job appends to have each row once."""

import contextlib
import gzip
import shutil

import h5py
import numpy as np
import pytest

import relume
from tests.support.alone import heard
from tests.support.ranks import run_ranks
from tests.support.scripts import launch

pytestmark = pytest.mark.filterwarnings("ignore:the loop was left")

WAYS = {
    "an open file": 'file = open("rows", "a"); ckpt.track(rows=file)',
    "a wrapped file": 'file = open("rows", "a"); ckpt.track(rows=relume.Appended(file))',
    "a path": 'file = open("rows", "a"); ckpt.track(rows=relume.Appended("rows"))',
    "track_all": 'file = open("rows", "a"); ckpt.track_all()',
    "inside an object": 'file = open("rows", "a"); ckpt.track(job={"log": file})',
}
LOOP = """
for step in ckpt.steps(14):
    print(step, file=file, flush=step % 3 == 0)
    check(step)
file.close()
"""


@pytest.mark.parametrize("way", WAYS)
def test_each_row_is_there_once_after_kills_and_nothing_is_destroyed(tmp_path, way):
    (tmp_path / "rows").write_text("from before\n")
    launches = [launch(tmp_path, WAYS[way] + LOOP, kill_at) for kill_at in (3, 5, 12, None)]
    assert (tmp_path / "rows").read_text().split("\n") == ["from before", *map(str, range(1, 15)), ""]
    assert [each.read_text().split() for each in sorted(tmp_path.glob("rows.*"))] == [
        list("123"),
        ["9", "10", "11", "12"],
    ]
    assert not any(each.warnings for each in launches)


def job(folder, until, resume=(), mode="a", name="rows"):
    """It fails after step `until`."""
    ckpt = relume.Checkpointer(folder / "run", every=4, keep=None, background=False)
    with contextlib.suppress(OverflowError), open(folder / name, mode, buffering=1) as file, ckpt:
        ckpt.track(rows=relume.Appended(file), state=(state := {"step": 0}))
        ckpt.resume(**dict(resume))
        for state["step"] in ckpt.steps(14) if until else ():
            print(state["step"], file=file)
            if state["step"] == until:
                raise OverflowError
    return state


def rows(path):
    return list(map(int, path.read_text().split()))


def test_a_rollback_cuts_it_back_and_a_job_that_only_looks_does_not(tmp_path):
    job(tmp_path, 11)
    job(tmp_path, None, {"step": 4})
    relume.open(tmp_path / "run", step=4).load_into(rows=relume.Appended(tmp_path / "rows"))
    assert (rows(tmp_path / "rows"), list(tmp_path.glob("rows.*"))) == (list(range(1, 12)), [])
    job(tmp_path, 6, {"step": 4})
    assert rows(tmp_path / "rows") == list(range(1, 7))


def test_a_look_back_after_the_last_step_leaves_all_rows(tmp_path):
    script = WAYS["an open file"] + LOOP.replace("file.close()", "ckpt.resume(step=12)")
    for total in (14, 15):
        launch(tmp_path, script.replace("steps(14)", f"steps({total})"), options={"keep": None})
    assert (rows(tmp_path / "rows"), list(tmp_path.glob("rows.*"))) == (list(range(1, 16)), [])


def test_a_reader_describes_it(tmp_path):
    job(tmp_path, 5)
    assert relume.open(tmp_path / "run").describe()["rows"] == {"file": str(tmp_path / "rows"), "length": 8}


def test_the_guard_cuts_it_back(tmp_path):
    with heard(), relume.Checkpointer(tmp_path / "run", every=4, guard="loss") as ckpt:
        ckpt.track(rows=relume.Appended(tmp_path / "rows"))
        losses = iter([1.0] * 6 + [np.nan] + [1.0] * 99)
        for step in ckpt.steps(14):
            with open(tmp_path / "rows", "a") as file:
                print(step, file=file)
            ckpt.report(loss=next(losses))
    assert rows(tmp_path / "rows") == list(range(1, 15)) and list(tmp_path.glob("rows.*"))


@pytest.mark.parametrize(("text", "words"), [(None, "has 0 bytes, and had 16"), ("x" * 40, "has other contents")])
def test_a_file_that_is_not_what_it_was_is_refused_before_anything_changes(tmp_path, text, words):
    job(tmp_path, 11)
    (tmp_path / "rows").write_text(text or "")
    with pytest.raises(relume.MismatchError, match=f'nothing has been changed(.|\n)*{words}.*"w"'):
        job(tmp_path, 14, mode="a" if text else "w")
    assert (tmp_path / "rows").read_text() == (text or "")
    assert job(tmp_path, None, {"skip": ["rows"]}) == {"step": 8}


def test_a_run_that_has_moved_or_has_another_file_goes_on(tmp_path):
    (tmp_path / "a").mkdir()
    job(tmp_path / "a", 11)
    shutil.move(tmp_path / "a", tmp_path / "b")
    job(tmp_path / "b", 13)
    assert rows(tmp_path / "b" / "rows") == list(range(1, 14))
    with pytest.warns(relume.CheckpointWarning, match="neither is cut back"):
        job(tmp_path / "b", 14, name="other")


def test_an_hdf5_dataset_is_cut_back(tmp_path):
    for until in (2, 11, 14):
        ckpt = relume.Checkpointer(tmp_path / "run", every=4)
        with contextlib.suppress(OverflowError), ckpt, h5py.File(tmp_path / "out.h5", "a") as file:
            series = file["u"] if "u" in file else file.create_dataset("u", (0, 3), "f8", maxshape=(None, 3))
            ckpt.track(series=relume.Appended(series))
            for step in ckpt.steps(14):
                series.resize(len(series) + 1, 0)
                series[-1] = step
                if step == until < 14:
                    raise OverflowError
    with h5py.File(tmp_path / "out.h5") as file, h5py.File(tmp_path / "out.h5.cut2") as side:
        assert (file["u"][:, 0].tolist(), side["u"][:, 0].tolist()) == (list(range(1, 15)), [9, 10, 11])


def test_ranks_have_files_of_their_own_and_one_that_only_the_first_writes(tmp_path):
    def body(group, until):
        with contextlib.suppress(OverflowError), relume.Checkpointer(tmp_path / "run", every=4, group=group) as ckpt:
            paths = {"own": tmp_path / f"own{group.rank}", "shared": tmp_path / "shared"}
            ckpt.track(**{name: relume.Appended(each) for name, each in paths.items()})
            for step in ckpt.steps(14):
                for path in list(paths.values())[: 1 if group.rank else 2]:
                    with open(path, "a") as file:
                        print(step, file=file)
                if step == until:
                    ckpt.wait()
                    raise OverflowError

    with heard():
        for ranks, until in ((2, 3), (2, 7), (2, 11), (3, None)):
            run_ranks(ranks, lambda group, until=until: body(group, until))
    assert [rows(tmp_path / name) for name in ("own0", "own1", "shared")] == [list(range(1, 15))] * 3
    assert rows(tmp_path / "own2") == list(range(9, 15))


def test_the_file_of_a_rank_that_is_gone_is_named(tmp_path):
    def body(group):
        with relume.Checkpointer(tmp_path / "run", group=group) as ckpt:
            ckpt.track(own=relume.Appended(tmp_path / f"own{group.rank}"), shared=relume.Appended(tmp_path / "all"))
            list(ckpt.steps(1))

    with heard() as warnings:
        run_ranks(3, body), run_ranks(2, body)
    [warning] = set(warnings)
    assert "own2" in warning and "own1" not in warning


def test_what_cannot_be_cut_is_refused(tmp_path):
    with gzip.open(tmp_path / "rows.gz", "at") as file, pytest.raises(ValueError, match="compressed"):
        relume.Appended(file)
    with h5py.File(tmp_path / "out.h5", "w") as file, pytest.raises(ValueError, match="maxshape"):
        relume.Appended(file.create_dataset("u", (3,), "f8"))


def test_a_file_that_the_run_had_made_is_gone_when_it_starts_over(tmp_path):
    script = """
    ckpt.track(rows=relume.Appended("rows"))
    for step in ckpt.steps(3):
        header = "" if os.path.exists("rows") else "step "
        with open("rows", "a") as file:
            file.write(f"{header}{step} ")
        check(step)
    """
    launch(tmp_path, script, kill_at=2), launch(tmp_path, script)
    assert (tmp_path / "rows").read_text() == "step 1 2 3 "
