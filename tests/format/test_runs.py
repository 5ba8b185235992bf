"""What format 3 has added opens and resumes, intact and damaged."""

import datetime
import json
import operator
import shutil
from pathlib import Path

import numpy as np
import pytest

import relume
from tests.format import reader, runs
from tests.support.alone import heard
from tests.support.command import relume_

pytestmark = pytest.mark.filterwarnings("error::relume.CheckpointWarning")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version-*"))[2:], ids=lambda path: path.name)
def unpack(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.unpack_archive(request.param / f"{name}.tar.xz", tmp_path, filter="data")


def restored_steps():
    """A run that started afresh would end on the same values."""
    events = map(json.loads, Path("run/relume-events.jsonl").read_text().splitlines())
    return [each["step"] for each in events if each["event"] == "restore"]


def ancestors(cell):
    return [] if cell is None else [cell, *ancestors(cell.mother)]


@pytest.mark.parametrize(("total", "grid"), [(3, [0, 1, 3, 5, 3, 0, 0, 0]), (4, [0, 1, 3, 5, 7, 4, 0, 0])])
def test_objects_come_back_with_their_ties_and_go_on(unpack, total, grid):
    unpack("graph")
    found = runs.colony(total)
    assert restored_steps() == [3]
    state, first, model = found.state, found.first, found.model
    line = ancestors(state["youngest"])
    assert len(line) == runs.Cell.born == 20 * total + 1 and state["cells"] == line[::20]
    assert line[-1] is first and first.heir is line[0] and first.age == total
    assert state["grid"] is state["window"].base is found.grid and found.grid.tolist() == grid
    assert state["window"].tolist() == grid[total : total + 2]
    assert type(shelf := state["shelf"]) is runs.Shelf and shelf == [total, first] and shelf.owner is shelf
    assert vars(state["vault"]) == {"coins": sum(range(total + 1)), "key": "the script's"}
    assert (state["rule"], state["scale"](10)) == {3: (operator.sub, -7), 4: (operator.add, 14)}[total]
    assert state["zone"].utcoffset(None) == datetime.timedelta(hours=total) and state["packed"].tolist() == [total]
    assert state["best"] is not model and state["best"].visits is not model.visits
    for each in (model, state["best"]):
        assert type(each) is runs.Cooling and not hasattr(each, "is_fresh") and each.weight.item() == total
        assert (each.temperature, each.visits) == (64 / 2**total, [*range(1, total + 1)])


def test_objects_open_with_no_script(unpack):
    unpack("graph")
    state = relume.open("run")["state"]
    line = ancestors(state["youngest"])
    assert len(line) == 61 and line[-1].heir is line[0] and line[-1].age == 3
    assert state["grid"].tolist() == [0, 1, 3, 5, 3, 0, 0, 0]


def history(last):
    rows = [{"step": step, "t": step / 2, "total": step * (step + 1) / 2} for step in range(1, last + 1)]
    return [rows[0], {"step": 2}, {"step": 3}, *rows[3:]]


def rows(first, last):
    return "".join(f"{step},{step / 2}\n" for step in range(first, last + 1))


def test_the_history_and_the_info(unpack):
    unpack("journal")
    assert relume.history("run") == history(10)
    checkpoint = relume.open("run")
    assert (checkpoint.step, checkpoint["locals"], checkpoint["u"].tolist()) == (8, {"t": 4.0}, [36, 36])
    assert checkpoint.info["config"] == {"dt": 0.5, "layers": [1, 2]}
    assert (checkpoint.info["ranks"], checkpoint.info["api_key"]) == (1, "***")


def test_a_killed_run_goes_on_with_each_row_once(unpack):
    unpack("journal")
    steps = []
    assert runs.walk(12, lambda _, step: steps.append(step)) == ([78, 78], 6.0) and steps == [9, 10, 11, 12]
    assert relume.history("run") == history(12)
    assert (Path("rows.csv").read_text(), Path("rows.csv.cut2").read_text()) == (rows(1, 12), rows(9, 10))


def test_another_file_in_place_of_the_output_is_not_cut(unpack):
    unpack("journal")
    Path("rows.csv").write_text(rows(2, 11))
    with pytest.warns(relume.CheckpointWarning, match="neither is cut back"):
        assert runs.walk(8) == ([36, 36], 4.0)
    assert Path("rows.csv").read_text() == rows(2, 11)


def test_a_damaged_line_costs_its_row_and_a_damaged_checkpoint_its_steps(unpack):
    unpack("journal-damaged")
    steps = []
    with heard() as texts:
        assert runs.walk(12, lambda _, step: steps.append(step)) == ([78, 78], 6.0)
        assert relume.history("run") == history(12)[1:]
    assert any("fell back" in each for each in texts)
    assert steps == [*range(5, 13)] and Path("rows.csv").read_text() == rows(1, 12)


def table(last):
    column = np.ones((1100, 1), "f4")
    column[1 : last + 1, 0] = column[: -last - 1 : -1, 0] = range(2, last + 2)
    return column.repeat(1024, 1)


def test_an_archive_of_deltas(unpack):
    unpack("deltas")
    assert len(list(Path("archive").rglob("*.delta-*"))) == 6
    assert [each.step for each in relume.checkpoints("archive")] == [1, 2, 3, 4]
    for each in relume.checkpoints("archive"):
        assert each["state"]["rounds"] == each.step and np.array_equal(each["state"]["table"], table(each.step))
    assert "No damage" in relume_("verify", "archive").out
    state = runs.embedding(6)
    assert restored_steps() == [4] and state["rounds"] == 6 and np.array_equal(state["table"], table(6))
    assert np.array_equal(relume.open("archive")["state"]["table"], table(6))
    assert relume.history("archive") == [{"step": step, "rows": 2 * step} for step in range(1, 7)]


def test_a_damaged_link_costs_the_later_checkpoints(unpack):
    unpack("deltas-damaged")
    for step in (3, 4):
        with pytest.raises(relume.UnrecoverableError):
            relume.open("archive", step=step)["state"]
    with pytest.warns(relume.CheckpointWarning, match="fell back"):
        state = runs.embedding(2)
    assert restored_steps() == [2] and state["rounds"] == 2 and np.array_equal(state["table"], table(2))


def test_a_loop_with_no_total_stays_stopped(unpack):
    unpack("stopped")
    assert (runs.endings(None), runs.endings(3)) == ([], [3])


def test_a_loop_that_was_left_after_a_nan(unpack):
    unpack("left")
    assert relume.open("run").step == 6
    with heard():
        assert runs.endings(7) == [6, 7]
    assert [each.step for each in relume.checkpoints("run")] == [3, 7]
    assert relume.open("run", step=3)["state"]["u"].tolist() == [3, 3]


def test_a_stream_goes_on_at_its_next_batch(unpack):
    unpack("stream")
    assert relume.open("run")["seen"] == [*range(6)]
    assert runs.stream(6) == [*range(10), 0, 1] and restored_steps() == [3]


def test_the_format_page_is_enough_to_read_deltas_and_the_journal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_deltas()
    runs.write_damaged_walk()
    archive = reader.Run([tmp_path / "archive"])
    skeleton = archive.manifest(0)["skeletons"]["state"]
    nodes = dict(zip(skeleton["keys"], skeleton["values"], strict=True))
    assert nodes["rounds"] == 4 and np.array_equal(archive.array(nodes["table"], 0), table(4))
    assert reader.Run([tmp_path / "run"]).history() == history(10)[1:]
