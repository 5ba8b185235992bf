import weakref

import pytest
from tqdm import tqdm

import relume
from tests.frameworks.warm import read_steps

SCRIPT, BUSY, AVERAGING = "accelerate_jobs.script", "accelerate_jobs.busy", "accelerate_jobs.averaging"
EVERY_3 = {"options": {"every": 3}}
CASES = {
    "one process, with workers": (1, [(4, 3), (7, 6)], {"workers": 1, **EVERY_3}),
    "every epoch gone through again": (1, [(14, 12)], {"start": "zero", **EVERY_3}),
    "the same, saved after each": (1, [(11, 10)], {"start": "zero", "saves": "epochs"}),
    "the epoch worked out from the step": (1, [(7, 5)], {"start": "worked out", "options": {"every": 5}}),
    "DDP": (2, [(8, 6)], {"use_seedable_sampler": True, "use_stateful_dataloader": True, **EVERY_3}),
    "split batches from buckets": (2, [(8, 6)], {"kind": "buckets", "split_batches": True, **EVERY_3}),
    "a dispatched stream": (2, [(8, 6)], {"kind": "stream", **EVERY_3}),
    "a stream on each rank": (2, [(8, 6)], {"kind": "stream", "dispatch_batches": False, **EVERY_3}),
    "Relume's loader": (2, [(8, 6)], {"kind": "ours", **EVERY_3}),
    "FSDP1": (2, [(9, 7)], {"way": "fsdp1", "options": {"every": 6}}),
    "FSDP2": (2, [(9, 7)], {"way": "fsdp2", "options": {"every": 6}}),
    "DeepSpeed": (2, [(9, 7)], {"way": "zero", "options": {"every": 6}}),
}


@pytest.mark.parametrize("case", CASES)
def test_killed_runs_are_exact(check_exact, case):
    ranks, kills, arguments = CASES[case]
    whole = check_exact(SCRIPT, kills, ranks, **arguments)
    assert whole[0]["warnings"] == [] and whole[0]["step"] == 15
    assert [count for count, _ in whole[0]["scores"]] == [7] * 3
    samples = [each for found in whole for each in found["samples"]]
    assert set(samples) == set(range(int(max(samples)) + 1))


def test_batches_that_are_taken_one_by_one_are_exact(check_exact):
    assert check_exact("accelerate_jobs.cycling", [(5, 4), (8, 6)])[0]["warnings"] == []


@pytest.mark.parametrize("form", ["break", "islice", "range", "two loaders"])
def test_a_loop_that_ends_before_its_loader_does_is_exact(check_exact, launch, tmp_path, form):
    whole = check_exact("accelerate_jobs.shortened", [(2, 1), (4, 3)], form=form)
    assert whole[0]["warnings"] == []
    assert launch("accelerate_jobs.shortened", tmp_path / "cut", form=form).finished == whole


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    return launch(BUSY, tmp_path_factory.mktemp("unbroken")).finished


def test_what_follows_the_step_in_the_body_is_in_its_checkpoint(check_exact):
    assert check_exact(BUSY, [(4, 2)])[0]["warnings"] == []


def test_a_break_on_any_condition_still_ends_its_epoch(check_exact):
    assert check_exact(BUSY, [(6, 4)], 2, cut=4)[0]["warnings"] == []


@pytest.mark.parametrize(
    ("arguments", "code", "saved"),
    [
        ({"trouble": [3, "signal"]}, 75, 3),
        ({"trouble": [5, "signal"]}, 75, 5),
        ({"trouble": [4, "error"]}, 0, 2),
        ({"limit": 4}, 0, 4),
        ({"limit": 3, "saves": True, "options": {"best": "min:rest"}}, 0, 3),
    ],
    ids=["preempted", "on the last batch", "an error", "a lower limit", "its own saves and a best"],
)
def test_a_job_that_ends_inside_the_body_is_continued_exactly(launch, unbroken, tmp_path, arguments, code, saved):
    assert launch(BUSY, tmp_path, **arguments).codes == [code]
    assert launch(BUSY, tmp_path).finished == unbroken
    assert read_steps(tmp_path)[0] == saved + 1


@pytest.mark.parametrize("form", ["around", "inside"])
def test_a_break_that_only_some_ranks_report_stalls_none(launch, tmp_path, form):
    def run(folder, limit):
        return launch("accelerate_jobs.with_one_bar", tmp_path / folder, 2, limit=limit, form=form).finished

    assert [each["step"] for each in run("cut", 4)] == [4, 4]
    assert run("cut", 6) == run("whole", 6)


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda each: tqdm(enumerate(each)), lambda each: zip(tqdm(each))])
def test_an_iterator_is_kept_only_if_more_than_its_loop_leads_to_it(wrap):
    from relume.accelerate._holders import is_kept

    class Loader:
        def __iter__(self):
            iterator = (each for each in [0])
            self.iterator = weakref.ref(iterator)
            return iterator

    loader, found = Loader(), []
    for _ in wrap(loader):
        found.append(is_kept(loader.iterator))
    variable = wrap(loader)
    for _ in variable:
        found.append(is_kept(loader.iterator))
    assert found == [False, True]


def test_a_job_that_leaves_at_each_multiple_goes_on_and_says_so(launch, unbroken, tmp_path):
    launch(BUSY, tmp_path, cut=6, leaves=True)
    [found] = launch(BUSY, tmp_path, cut=6, leaves=True).finished
    assert found["weights"] == unbroken[0]["weights"]
    assert ["left its loop after step 6" in each for each in found["warnings"]] == [True]


def test_a_preempted_job_has_a_save_before_the_rest_of_the_body_and_names_it(launch, tmp_path):
    launch(BUSY, tmp_path, trouble=[3, "signal and kill"])
    [warning] = launch(BUSY, tmp_path).finished[0]["warnings"]
    assert "step 3 was saved in the middle" in warning


def test_a_run_that_has_stopped_early_stays_stopped_until_its_limit_is_raised(launch, tmp_path):
    found = [launch("accelerate_jobs.stopping", tmp_path, patience=each).finished[0] for each in (3, 3, 5)]
    assert found == [[3, []], [3, []], [5, []]]


@pytest.mark.parametrize(("first", "then"), [({"epochs": 2}, {"epochs": 4}), ({"form": "flag", "limit": 2},) * 2])
def test_a_run_that_has_ended_is_extended_or_left_exactly(launch, tmp_path, first, then):
    whole = launch(AVERAGING, tmp_path / "whole", **then).finished
    launch(AVERAGING, tmp_path / "cut", **first)
    assert launch(AVERAGING, tmp_path / "cut", **then).finished == whole


@pytest.mark.parametrize(("form", "text"), [("for", "changed average, scheduler once more"), ("while", "left out")])
def test_a_job_with_no_step_left_names_what_it_repeats_or_leaves_out(launch, tmp_path, form, text):
    first, second = (launch(AVERAGING, tmp_path, limit=2, form=form).finished[0] for _ in range(2))
    assert first["warnings"] == [] and [text in each for each in second["warnings"]] == [True]


def test_loaders_keep_their_lengths_and_batches(launch, tmp_path):
    for found in launch("accelerate_jobs.shapes", tmp_path, 2).finished:
        assert {name: each for name, each in found.items() if each[0] != each[1]} == {}


@pytest.mark.parametrize("config", [{}, {"dispatch_batches": True}])
def test_other_ranks_get_the_samples_that_the_epoch_had_left(launch, tmp_path, config):
    seen = launch("accelerate_jobs.one_epoch", tmp_path, 2, stop=3, **config).finished
    seen += launch("accelerate_jobs.one_epoch", tmp_path, 3, stop=None, **config).finished
    assert sorted(each for part in seen for each in part) == list(range(24))


def test_a_plain_checkpointer_keeps_the_position_the_accumulation_and_the_schedule(check_exact):
    found = check_exact("accelerate_jobs.by_hand", [(4, 3)], 2, **EVERY_3)[0]
    assert found["rates"] == pytest.approx([1 - step / 6 for step in range(6)])
    assert found["warnings"] == []


def test_only_a_schedule_that_would_end_early_is_slowed(launch, tmp_path):
    assert launch("accelerate_jobs.schedules", tmp_path, 2).finished[0][1] == pytest.approx([0.5] * 3)


def test_a_schedule_keeps_its_course_on_another_number_of_ranks(launch, tmp_path):
    assert launch("accelerate_jobs.stretched", tmp_path, 2, stop=2).finished[0] == pytest.approx([0.75, 1, 0.75, 0.75])
    assert launch("accelerate_jobs.stretched", tmp_path, stop=6).finished[0] == pytest.approx([0.25, 0.5, 0.25, 0.5])


@pytest.mark.parametrize("destroys", [False, True])
def test_a_save_on_the_last_batch_is_made_without_a_close(launch, tmp_path, destroys):
    assert launch("accelerate_jobs.unclosed", tmp_path, 2, destroys=destroys).codes == [0, 0]
    assert relume.open(tmp_path / "run").step == 2


def test_an_import_goes_on_at_its_batch(launch, tmp_path):
    old = launch("accelerate_jobs.imported", tmp_path, is_old=True).finished
    assert launch("import_jobs.command", tmp_path, words=["import", "old", "imported"]).finished[0][0] == 0
    assert launch("accelerate_jobs.imported", tmp_path, is_old=False).finished == old


def test_what_would_not_resume_is_refused_or_named(launch, tmp_path):
    [found] = launch("accelerate_jobs.misuses", tmp_path).finished
    assert "not a Network" in found["no accelerator"] and "Did you mean 'every'" in found["option"]
    assert "Choose another" in found["name"]
    assert "no skip_first_batches" in found["warnings"][0] and "prepared after resume()" in found["warnings"][1]
    assert found["saved"] == ["data", "model"] and not found["is_patched"]
