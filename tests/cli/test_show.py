"""show, on NumPy state."""

import dataclasses

import numpy as np

import relume
from tests.support.command import COLUMNS, ROWS, make_run, relume_, reporting_run, save_alone


@dataclasses.dataclass
class Solver:
    time: float
    history: list


def test_show_gives_shapes_dtypes_sharding_and_sizes(tmp_path):
    run = make_run(tmp_path, axis=1)
    lines = [" ".join(line.split()) for line in relume_("show", run, "--step", 1).out.splitlines()]
    assert lines[4:] == ["field float32[96, 60] 23 kB 4 pieces along axis 1", "stats", "└─ seen 10"]
    [row] = relume_("show", run, "--only", "field", "--json").json["values"]
    assert row["pieces"] == [{"rank": at, "offset": [0, 15 * at], "shape": [ROWS, COLUMNS // 4]} for at in range(4)]


def test_show_walks_containers_and_counts_a_shared_array_once(tmp_path):
    shared = np.zeros(1000, np.uint8)
    state = {"a": shared, "b": shared, 7: Solver(0.5, [np.ones(2), (1, 2)]), "empty": {}, "blob": bytes(70_000)}
    run = save_alone(tmp_path, state=state)
    rows = {row["path"]: row for row in relume_("show", run, "--json").json["values"]}
    assert list(rows) == [
        f"state/{path}" for path in ("a", "b", "[7]/time", "[7]/history/[0]", "[7]/history/[1]", "empty", "blob")
    ]
    assert (rows["state/b"]["same_as"], rows["state/[7]/time"]["value"]) == ("state/a", 0.5)
    assert relume_("show", run, "--depth", 1).out.splitlines()[-1].split() == ["state", "7", "values", "71", "kB"]


def test_show_says_what_made_the_checkpoint(tmp_path):
    run = reporting_run(tmp_path, 1, lambda step: {}, info={"commit": "4f2a"})
    assert relume_("show", run, "--json").json["info"] == relume.open(run).info
    assert all(each in relume_("show", run).out for each in (" ranks=1 ", ' commit="4f2a"'))
