import shutil

import pytest

import relume
from tests.frameworks.warm import read_steps

pytestmark = pytest.mark.slow

TRAIN = "transformers_jobs.train"
# Epochs have four steps: after these, the runs go on from mid-epoch, from an epoch's last batch, and mid-epoch again.
KILLS = [(3, 2), (5, 4), (7, 6)]


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2])
def test_distilgpt2_is_exact(check_exact, tmp_path, ranks):
    whole = check_exact(TRAIN, [(3, 2)], ranks, model="distilbert/distilgpt2", size=6 * ranks, max_steps=4)
    assert whole[0]["counters"][1] == 4
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_runs_are_exact(check_exact, tmp_path, ranks):
    whole = check_exact(TRAIN, KILLS, ranks, size=8 * ranks, eval_strategy="epoch", eval_on_start=True)
    rows = relume.history(tmp_path / "cut/out/checkpoints")
    steps = {name: [row["step"] for row in rows if name in row] for name in ("loss", "eval_loss", "grad_norm")}
    assert steps == {"loss": list(range(1, 13)), "eval_loss": [0, 4, 8, 12], "grad_norm": [3, 6, 9, 12]}
    assert "eval_runtime" in relume.open(tmp_path / "cut/out/checkpoints").metrics
    epochs = [sorted(each for rank in whole for each in rank["seen"][8 * at : 8 * at + 8]) for at in range(3)]
    assert epochs == [list(range(8 * ranks))] * 3
    assert whole[0]["seen"][:8] != whole[0]["seen"][8:16]


@pytest.mark.parametrize(("ranks", "data"), [(1, {"size": 13, "stream": True}), (2, {"size": 26})])
def test_steps_that_run_again_are_verified(check_exact, tmp_path, ranks, data):
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_steps": 3, "max_steps": 7}
    check_exact(TRAIN, [(6, 3)], ranks, **settings | data)
    rows = relume.history(tmp_path / "cut/out/checkpoints")
    assert ranks > 1 or rows[2]["logged_loss"] == pytest.approx(sum(row["loss"] for row in rows[:3]) / 3)


CASES = {
    "accumulation": {"size": 13, "gradient_accumulation_steps": 2},
    "plateau": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 1, "threshold": 0.5},
        "eval_strategy": "steps",
        "eval_steps": 1,
    },
    "persistent workers": {
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "eval_strategy": "epoch",
    },
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "stream": {"stream": True, "max_steps": 10},
}


@pytest.mark.parametrize("case", CASES)
def test_features_are_exact(check_exact, case):
    check_exact(TRAIN, KILLS, **CASES[case])


def test_stream_on_two_ranks(check_exact):
    check_exact(TRAIN, [(7, 6)], 2, stream=True, size=17, max_steps=9)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 9},
        {"size": 12, "dataloader_num_workers": 2},
        {"size": 9, "accelerator_config": {"dispatch_batches": False}},
    ],
)
def test_a_stream_has_the_steps_and_samples_that_accelerate_gives(launch, tmp_path, settings):
    ranks = launch("transformers_jobs.split_stream", tmp_path, 2, **settings).finished
    theirs, ours = (
        [{*first, *second} for first, second in zip(*each, strict=True)] for each in zip(*ranks, strict=True)
    )
    assert len(ours) == len(theirs) == 3 and ours[:2] == theirs[:2]
    assert set().union(*ours) == set().union(*theirs) == set(range(settings["size"]))


def test_early_stopping_keeps_its_count_and_its_verdict(check_exact, launch, tmp_path):
    settings = {"patience": 2, "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    whole = check_exact(TRAIN, [(5, 4)], **settings)
    assert whole[0]["counters"][1] == 6
    assert launch(TRAIN, tmp_path / "cut", **settings).finished == whole
    assert read_steps(tmp_path / "cut") == []


def test_a_run_that_another_callback_stopped_goes_on(launch, tmp_path):
    assert launch(TRAIN, tmp_path, stop_at=5).finished[0]["counters"][1] == 5
    assert launch(TRAIN, tmp_path).finished[0]["counters"][1] == 12
    assert read_steps(tmp_path) == list(range(6, 13))


def test_best_model_is_loaded_at_the_end(launch, tmp_path):
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    [first] = launch(TRAIN, tmp_path, **settings).finished
    assert first["is_best"]
    assert [each.step for each in relume.checkpoints(tmp_path / "out/checkpoints")] == [4, 12]
    [again] = launch(TRAIN, tmp_path, **settings).finished
    assert (read_steps(tmp_path), again["weights"]) == ([], first["weights"])


@pytest.mark.parametrize(
    ("settings", "options", "steps"),
    [
        ({"save_steps": 5}, {}, [5, 10, 12]),
        ({"save_steps": 5}, {"every": 7}, [7, 12]),
        ({"save_strategy": "epoch"}, {}, [4, 8, 12]),
        ({"save_strategy": "no"}, {}, [12]),
    ],
)
def test_trainer_arguments_decide_when_to_save(launch, tmp_path, settings, options, steps):
    assert launch(TRAIN, tmp_path, options={"keep": None} | options, **settings).finished
    assert [each.step for each in relume.checkpoints(tmp_path / "out/checkpoints")] == steps
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["checkpoints"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_preemption(launch, tmp_path, ranks):
    settings = {"size": 8 * ranks, "save_strategy": "no", "num_train_epochs": 6}
    preempted = launch(TRAIN, tmp_path / "cut", ranks, preempt=2, **settings)
    assert preempted.codes == [75] * ranks, preempted.output
    last = read_steps(tmp_path / "cut")[-1]
    resumed = launch(TRAIN, tmp_path / "cut", ranks, **settings).finished
    assert read_steps(tmp_path / "cut") == list(range(last + 1, 25))
    assert resumed == launch(TRAIN, tmp_path / "whole", ranks, **settings).finished


def test_a_lost_node_is_rebuilt_with_the_best_model(launch, tmp_path):
    settings = {"spread": True, "num_train_epochs": 1, "size": 16, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    whole = launch(TRAIN, tmp_path / "whole", 2, **settings).finished
    launch(TRAIN, tmp_path / "cut", 2, kill=(3, 2), **settings)
    shutil.rmtree(tmp_path / "cut/disks/node0")
    resumed = launch(TRAIN, tmp_path / "cut", 2, **settings).finished
    assert read_steps(tmp_path / "cut") == [3, 4]
    assert all(each["is_best"] for each in whole)
    assert [each["weights"] for each in resumed] == [each["weights"] for each in whole]


def test_fewer_ranks_finish_the_epoch(launch, tmp_path):
    settings = {"size": 16, "num_train_epochs": 1}
    whole = launch(TRAIN, tmp_path / "whole", 2, **settings).finished
    launch(TRAIN, tmp_path / "cut", 2, kill=(3, 2), **settings)
    [alone] = launch(TRAIN, tmp_path / "cut", 1, gradient_accumulation_steps=2, **settings).finished
    assert read_steps(tmp_path / "cut") == [3, 4]
    assert sorted(alone["seen"][4:]) == sorted(whole[0]["seen"][4:] + whole[1]["seen"][4:])


@pytest.mark.parametrize(
    ("kill", "size", "settings", "counts"),
    [
        ((5, 4), 12, {}, [8, 12, 12]),
        ((7, 6), 12, {}, [8, 8, 12]),
        ((2, 1), 14, {"gradient_accumulation_steps": 3, "save_steps": 1}, [8, 14, 14]),
        ((2, 1), 14, {"gradient_accumulation_steps": 2, "save_steps": 1}, [8, 14, 14]),
        ((5, 4), 6, {"max_steps": 10}, [8, 6, 6]),
        ((7, 6), 6, {"max_steps": 12}, [8, 4, 6, 6]),
    ],
)
def test_a_dataset_of_another_length(launch, tmp_path, kill, size, settings, counts):
    launch(TRAIN, tmp_path, kill=kill, **settings)
    seen = iter(launch(TRAIN, tmp_path, size=size, **settings).finished[0]["seen"])
    parts = [sorted(next(seen) for _ in range(count)) for count in counts]
    assert not list(seen)
    assert all(part == list(range(len(part))) for part in parts if len(part) > 4)


@pytest.mark.parametrize(
    ("size", "settings", "advice"), [(4, {}, "Set max_steps"), (24, {"max_steps": 12}, "Set num_train_epochs")]
)
def test_a_length_that_would_end_the_run_early_is_refused(launch, tmp_path, size, settings, advice):
    launch(TRAIN, tmp_path, kill=(5, 4), **settings)
    assert f"would end this run early. {advice}" in launch(TRAIN, tmp_path, size=size, **settings).output


def test_training_leaves_nothing_behind(launch, tmp_path):
    assert launch("transformers_jobs.as_a_guest", tmp_path).finished == [[]]


def test_refusals(launch, tmp_path):
    [errors] = launch("transformers_jobs.refusals", tmp_path).finished
    expected = {
        "track": "'model' in track= is the integration's own",
        "sharded": "does not support Trainer with a model that was loaded sharded",
        "argument": "auto_find_batch_size=True",
        "sampling": "batch_rebalance",
        "option": "Did you mean 'keep'",
        "twice": "attach once",
        "no trainer": "not a GPT2LMHeadModel",
        "path": "resumes by itself",
        "trial": "hyperparameter_search",
        "required": "has no checkpoint",
        "changed": "lacks or has changed _save_checkpoint(model, trial), _load_rng_state(checkpoint), "
        "get_resumed_dataloader(dataloader, num_batches)",
    }
    assert {name: text for name, text in errors.items() if expected[name] not in text} == {}


def test_manual_page(launch, tmp_path):
    assert launch("transformers_jobs.manual_page", tmp_path).finished == [3]
    assert relume.open(tmp_path / "out/checkpoints").step == 3


def test_accelerate_loop_of_the_manual_is_exact(check_exact):
    whole = check_exact("transformers_jobs.accelerate_page", [(13, 10)], 2)
    assert whole[0][1] == 21


def test_a_subclass_hears_of_its_own_state_until_that_is_tracked(launch, check_exact, tmp_path):
    job = "transformers_jobs.subclassed"
    [warning] = launch(job, tmp_path / "none", tracked=[]).finished[0]["warnings"]
    assert "Averaging changes 'average', 'count' as it trains" in warning
    [warning] = launch(job, tmp_path / "one", tracked=["average"]).finished[0]["warnings"]
    assert "changes 'count' as" in warning
    assert check_exact(job, [(3, 2)], tracked=["average", "own"])[0]["warnings"] == []
    [warning] = launch(job, tmp_path / "cut", tracked=["average", "own"], resets=True).finished[0]["warnings"]
    assert "has changed 'average' after the restore" in warning


def test_exported_folders_are_there_for_on_save_and_are_rotated(launch, check_exact, tmp_path):
    [whole] = check_exact("transformers_jobs.exporting", [(4, 3)])
    assert (whole["folders"], whole["best"]) == (["checkpoint-1", "checkpoint-6"], "out/checkpoint-1")
    assert whole["is_whole"] and whole["warnings"] == []
    [without] = launch("transformers_jobs.exporting", tmp_path / "without", export=False).finished
    assert (without["folders"], without["weights"]) == ([], whole["weights"])
    assert "on_save of Uploader seems to need" in without["warnings"][0]
