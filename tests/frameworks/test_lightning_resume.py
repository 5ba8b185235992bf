"""Going on from a .ckpt file, and doing at a resume what Lightning's own does."""

import pytest

pytestmark = pytest.mark.slow

JOBS = "lightning_resume_jobs"
SIXTH = {"saving": {"every_n_train_steps": 6}, "crash_at": 7}
FILES = {
    "end of an epoch": ({"crash_at": 9}, 8, [2, 0]),
    "after fit": ({"cut": {"max_epochs": 1}, "scaled": True}, 4, [1, 0]),
    "cut by max_steps": ({"cut": {"max_steps": 6}}, 6, [1, 2]),
    "end of a batch": (SIXTH, 6, [1, 2]),
    "an epoch's last batch": ({"saving": {"every_n_train_steps": 4}, "crash_at": 5}, 4, [1, 0]),
    "amid accumulation": (
        {
            "crash_at": 3,
            "val_check_interval": 3,
            "accumulate_grad_batches": 2,
            "saving": {"every_n_epochs": 1},
            "limit_train_batches": 4,
        },
        1,
        [0, 2],
    ),
    "stream": (SIXTH | {"loader": "stream"}, 6, [1, 2]),
    "cycled loaders": ({"saving": {"every_n_train_steps": 7}, "crash_at": 8, "loader": "cycled"}, 7, [1, 3]),
    "manual optimization": ({"model": "ByHand", "crash_at": 10}, 4, [1, 0]),
    "averaged weights": ({"crash_at": 9, "is_averaged": True}, 8, [2, 0]),
    "shuffled": (SIXTH | {"loader": "shuffled"}, 6, [1, 2]),
    "before version 1.5": ({"crash_at": 9, "is_old": True}, 8, [2, 0]),
}


@pytest.fixture(scope="module")
def imported(launch, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("imported"), {name: each[0] for name, each in FILES.items()}
    return folder, launch(f"{JOBS}.imported", folder, cases=cases).finished[0]


def test_an_imported_file_goes_on_exactly_or_says_why_not(imported):
    for name, (_, step, first) in FILES.items():
        found = dict(imported[1][name])
        said = found.pop("said")
        assert found == {"step": step, "first": first, "is_tail": True, "is_exact": name != "shuffled"}, name
        assert ("goes on after batch" in said) == bool(first[1]), name
        assert ("some may come twice" in said) == (name in ("shuffled", "stream")), name


def test_two_ranks_go_on_from_a_file(launch, imported, tmp_path):
    source = str(imported[0] / "end of a batch/imported")
    [(first, one), (_, other)] = launch(f"{JOBS}.on_with_ranks", tmp_path, 2, source=source).finished
    assert (first, one["counters"][:2], one) == ([1, 2], [3, 12], other)


def test_what_a_load_hook_changes_is_obeyed(launch, tmp_path):
    [found] = launch(f"{JOBS}.edited", tmp_path).finished
    assert [edit for edit, (theirs, ours) in found.items() if theirs != ours] == []
    unchanged = [
        edit for edit, (theirs, _) in found.items() if theirs["optimizers"] == found["nothing"][0]["optimizers"]
    ]
    assert unchanged == ["nothing", "new module", "renamed"]


def test_a_hook_hides_no_misfit(launch, tmp_path):
    [[renamed, reordered]] = launch(f"{JOBS}.unmended", tmp_path).finished
    assert "on_load_checkpoint leaves does not fit" in renamed
    assert 'rename={"model/net.first": "model/net.body"}' in renamed
    assert "optimizers/[0] has model/net.first.weight in group 1" in reordered


def test_a_changed_patience_falls_under_the_rule_for_settings(launch, tmp_path):
    [[first, (kept, [warning]), new]] = launch(f"{JOBS}.patience", tmp_path).finished
    assert (first, kept, new) == ([3, []], 3, [5, []])
    assert "patience stays 1, not 3" in warning


def test_the_best_file_is_remembered_in_a_new_version_folder(launch, tmp_path):
    [[whole, _, again]] = launch(f"{JOBS}.best_file", tmp_path).finished
    assert (whole, again) == (["epoch=1-step=8.ckpt", True, 0.0, "version_0"], [*whole[:3], "version_1"])


def test_sampler_weights_that_a_callback_moves(launch, tmp_path):
    [[whole, resumed]] = launch(f"{JOBS}.moved_weights", tmp_path).finished
    assert resumed == whole


def test_further_objects_are_tracked(launch, tmp_path):
    [[stats, error]] = launch(f"{JOBS}.tracked", tmp_path).finished
    assert stats == {"batches": 12}
    assert "'data' in track= is the integration's own" in error


def test_the_callback_has_every_option_of_the_checkpointer(launch, tmp_path):
    [[theirs, ours]] = launch(f"{JOBS}.options", tmp_path).finished
    assert "every" in theirs
    assert {name: ours.get(name) for name in theirs} == theirs
