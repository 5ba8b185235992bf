import shutil

import pytest

import relume
from tests.frameworks.warm import read_steps

pytestmark = pytest.mark.slow

FIT = "lightning_jobs.fit"
# Epochs have four steps: after these, the runs go on from mid-epoch, from an epoch's last batch, and mid-epoch again.
KILLS = [(3, 2), (5, 4), (7, 6)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_runs_are_exact(check_exact, tmp_path, ranks):
    whole = check_exact(FIT, KILLS, ranks)
    rows = relume.history(tmp_path / "cut/run")
    usual, at_end = {"step", "loss", "loss_step"}, {"val_loss", "loss_epoch", "error", "first"}
    assert list(map(set, rows)) == [usual, usual, usual, usual | at_end] * 3
    assert [row["loss"] == row["loss_step"] for row in rows] == [ranks == 1] * 12  # the latter is a mean over ranks
    assert whole[0]["counters"] == [3, 12]
    epochs = [sorted(each for rank in whole for each in rank["seen"][8 * at : 8 * at + 8]) for at in range(3)]
    assert epochs == [list(range(8 * ranks))] * 3
    assert whole[0]["seen"][:8] != whole[0]["seen"][8:16]


def test_steps_that_run_again_are_verified(check_exact, tmp_path):
    settings = {"size": 28, "accumulate_grad_batches": 2, "val_check_interval": 3, "options": {"every": 3}}
    check_exact(FIT, [(6, 3)], 2, max_epochs=2, **settings)
    assert '"loaders":{"data/0":[1,' in (tmp_path / "cut/run/journal/rank00001.log").read_text()


def test_a_row_has_the_mean_loss_of_its_batches_though_a_job_stops_among_them(launch, tmp_path):
    settings = {"size": 10, "accumulate_grad_batches": 3, "max_epochs": 1, "limit_val_batches": 0}
    assert launch(FIT, tmp_path, extra=["stop"], **settings).finished[0]["counters"][1] == 0
    [result] = launch(FIT, tmp_path, **settings).finished
    losses = [metrics["loss_step"] for hook, _, _, metrics, _ in result["diary"] if hook.startswith("batch")]
    rows = relume.history(tmp_path / "run")
    assert [row["loss"] for row in rows] == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 2])


def test_three_ranks_keep_the_order_of_summation(check_exact):
    check_exact(FIT, [(3, 2)], 3, max_epochs=1)


def test_fsdp2(check_exact):
    check_exact(FIT, [(7, 6)], 2, model="Sharded", max_epochs=2)


@pytest.mark.parametrize(("use_orig_params", "epochs"), [(True, 3), (False, 2)])
def test_fsdp1_is_exact_and_goes_on_with_three_ranks(check_exact, launch, tmp_path, use_orig_params, epochs):
    settings = {"fsdp": {"use_orig_params": use_orig_params}, "size": 16}
    whole = check_exact(FIT, [(7, 6)], 2, max_epochs=2, **settings)
    other = launch(FIT, tmp_path / "cut", 3, max_epochs=epochs, **settings).finished
    assert read_steps(tmp_path / "cut") == [9, 10, 11] * (epochs - 2)
    assert (other[0]["weights"] == whole[0]["weights"]) == (epochs == 2)


CASES = {
    "validation mid-epoch": {"val_check_interval": 2},
    "accumulation": {"size": 14, "accumulate_grad_batches": 2},
    "limited epochs": {"size": 20, "limit_train_batches": 4},
    "max_steps": {"max_epochs": -1, "max_steps": 11},
    "manual optimization": {"model": "Manual", "size": 10},
    "loss scaling and progress bar": {"scaled": True, "enable_progress_bar": True},
    "callbacks": {"extra": ["average", "accumulate", "freeze", "files"], "size": 10, "max_epochs": 4},
    "persistent workers": {"loader": "workers", "num_sanity_val_steps": 0},
    "sampler": {"loader": "weighted"},
    "relume's loader": {"loader": "relume"},
    "stream": {"loader": "stream"},
    "stream in workers": {"loader": "stream in workers", "max_epochs": 2},
    "two loaders, cycled": {"loader": "cycled"},
    "two loaders, padded": {"loader": "padded"},
    "reloaded loader": {"loader": "reloaded", "reload_dataloaders_every_n_epochs": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_features_are_exact(check_exact, case):
    check_exact(FIT, KILLS, **CASES[case])


def test_distributed_sampler(check_exact):
    check_exact(FIT, [(7, 6)], 2, loader="distributed", max_epochs=2)


def test_finished_run_trains_no_more_and_can_be_extended(launch, tmp_path):
    settings = {"max_epochs": -1, "extra": ["average"]}
    first = launch(FIT, tmp_path / "cut", max_steps=7, **settings).finished
    again = launch(FIT, tmp_path / "cut", max_steps=7, **settings)
    assert again.finished == first and "nothing is left to train" in again.output
    assert read_steps(tmp_path / "cut") == []
    longer = launch(FIT, tmp_path / "cut", max_steps=10, **settings).finished
    assert read_steps(tmp_path / "cut") == [8, 9, 10]
    assert launch(FIT, tmp_path / "whole", max_steps=10, **settings).finished == longer


def test_early_stopping_keeps_its_count_and_its_verdict(check_exact, launch, tmp_path):
    settings = {"extra": ["early"], "max_epochs": 9}
    whole = check_exact(FIT, [(11, 10)], **settings)
    assert whole[0]["counters"] == [3, 12]
    assert launch(FIT, tmp_path / "cut", **settings).finished == whole
    assert read_steps(tmp_path / "cut") == []


def test_best_follows_a_logged_metric(launch, tmp_path):
    options = {"every": None, "best": "min:val_loss", "keep": 1}
    [result] = launch(FIT, tmp_path, options=options, val_check_interval=2).finished
    losses = {
        step: metrics["val_loss"] for hook, _, step, metrics, _ in result["diary"] if hook == "validation" and step
    }
    best = relume.open(tmp_path / "run", tag="best")
    assert (best.step, best.metrics["val_loss"]) == min(losses.items(), key=lambda item: item[1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_preemption_then_lost_disks(launch, tmp_path, ranks):
    options = {"every": None, "archive": str(tmp_path / "archive")}
    preempted = launch(FIT, tmp_path / "cut", ranks, preempt=2, options=options, max_epochs=6)
    assert preempted.codes == [75] * ranks, preempted.output
    last = read_steps(tmp_path / "cut")[-1]
    shutil.rmtree(tmp_path / "cut" / "run")
    resumed = launch(FIT, tmp_path / "cut", ranks, options=options, max_epochs=6).finished
    assert read_steps(tmp_path / "cut") == list(range(last + 1, 25))
    assert resumed == launch(FIT, tmp_path / "whole", ranks, max_epochs=6).finished


def test_a_lost_node_is_rebuilt(launch, tmp_path):
    settings = {"spread": True, "max_epochs": 1}
    launch(FIT, tmp_path / "cut", 2, kill=(3, 2), **settings)
    shutil.rmtree(tmp_path / "cut/disks/node0")
    resumed = launch(FIT, tmp_path / "cut", 2, **settings).finished
    assert read_steps(tmp_path / "cut") == [3, 4]
    assert resumed == launch(FIT, tmp_path / "whole", 2, **settings).finished


def test_ranks_that_lightning_starts_itself(launch, tmp_path):
    settings = {"strategy": "ddp_fork", "devices": 2, "size": 16, "max_epochs": -1}
    assert launch(FIT, tmp_path / "cut", max_steps=2, **settings).finished
    [resumed] = launch(FIT, tmp_path / "cut", max_steps=5, **settings).finished
    assert set(read_steps(tmp_path / "cut")) == {3, 4, 5}
    assert resumed["weights"] == launch(FIT, tmp_path / "whole", max_steps=5, **settings).finished[0]["weights"]


def test_best_file_needs_a_model_checkpoint(launch, tmp_path):
    [[(case, error)]] = launch("lightning_jobs.best_file", tmp_path).finished
    assert case == "without"
    assert "load_into(model=model)" in error


def test_fewer_ranks_finish_the_epoch(launch, tmp_path):
    whole = launch(FIT, tmp_path / "whole", 2, max_epochs=1).finished
    launch(FIT, tmp_path / "cut", 2, kill=(3, 2), max_epochs=1)
    [alone] = launch(FIT, tmp_path / "cut", 1, size=16, max_epochs=1).finished
    assert read_steps(tmp_path / "cut") == [3, 4, 5, 6]
    assert sorted(alone["seen"][4:]) == sorted(whole[0]["seen"][4:] + whole[1]["seen"][4:])


@pytest.mark.parametrize(
    ("kill", "size", "settings", "counts", "says"),
    [
        ((5, 4), 12, {}, [8, 12, 12], None),
        ((5, 4), 6, {}, [8, 6, 6], None),
        ((3, 2), 12, {}, [8, 12, 12], "goes on with"),
        ((7, 6), 12, {}, [8, 8, 12], "goes on with"),
        ((7, 6), 6, {}, [8, 4, 6, 6], "starts over"),
        ((3, 2), 20, {"limit_train_batches": 3}, [6, 6, 6], "goes on with"),
        ((5, 4), 20, {"limit_train_batches": 2}, [4, 4, 4], None),
    ],
)
def test_a_dataset_of_another_length(launch, tmp_path, kill, size, settings, counts, says):
    launch(FIT, tmp_path, kill=kill, **settings)
    resumed = launch(FIT, tmp_path, size=size, **settings)
    [result] = resumed.finished
    seen = iter(result["seen"])
    parts = [[next(seen) for _ in range(count)] for count in counts]
    assert not list(seen)
    assert [len(set(part)) for part in parts] == counts
    assert settings or all(sorted(part) == list(range(len(part))) for part in parts if len(part) > 4)
    hooks = [hook for hook, _, step, _, _ in result["diary"] if step and hook in ("validation", "epoch end")]
    assert hooks == ["validation", "epoch end"] * 3
    assert resumed.output.count("The dataset had 8 samples") == bool(says)
    assert not says or says in resumed.output


def test_a_grown_dataset_is_resumed_twice_in_one_epoch(launch, tmp_path):
    settings = {"options": {"every": 1}, "max_epochs": 2}
    launch(FIT, tmp_path, kill=(2, 1), **settings)
    launch(FIT, tmp_path, kill=(3, 2), size=12, **settings)
    [result] = launch(FIT, tmp_path, size=12, **settings).finished
    assert [sorted(result["seen"][:8]), sorted(result["seen"][8:])] == [list(range(8)), list(range(12))]


@pytest.mark.parametrize("kill", [(3, 2), (5, 4)])
def test_several_loaders_change_their_lengths_only_between_epochs(launch, tmp_path, kill):
    launch(FIT, tmp_path, kill=kill, loader="with another")
    resumed = launch(FIT, tmp_path, size=12, loader="with another")
    if kill == (3, 2):
        assert "had 8 samples and has 12 now, which the trainer's counters can't follow" in resumed.output
    else:
        assert resumed.finished[0]["counters"] == [3, 16]


@pytest.mark.parametrize(("loader", "is_split", "times"), [("stream", False, 2), ("own stream", True, 1)])
def test_a_stream_is_not_shared_out_if_it_is_not_to_be_or_splits_itself(launch, tmp_path, loader, is_split, times):
    ranks = launch(FIT, tmp_path, 2, loader=loader, use_distributed_sampler=is_split, max_epochs=1).finished
    assert sorted(each for rank in ranks for each in rank["seen"]) == sorted([*range(16)] * times)


@pytest.mark.parametrize(("loader", "is_shared"), [("sized stream", True), ("own sampler", False)])
def test_a_stream_goes_on_with_fewer_ranks_or_starts_over(launch, tmp_path, loader, is_shared):
    settings = {"loader": loader, "size": 16, "max_epochs": 1, "use_distributed_sampler": is_shared}
    before = [each for rank in launch(FIT, tmp_path, 2, max_steps=2, **settings).finished for each in rank["seen"]]
    after = launch(FIT, tmp_path, **settings)
    since = after.finished[0]["seen"][4:]  # the list is restored with rank 0's samples
    assert len(set(before)) == 8
    assert sorted(since + before * is_shared) == list(range(16))
    assert ("starts over" in after.output) != is_shared


def test_data_that_has_changed_is_refused_or_started_over(launch, tmp_path):
    launch(FIT, tmp_path, kill=(3, 2), loader="unrepeatable stream")
    assert "starts with other samples" in launch(FIT, tmp_path, loader="unrepeatable stream").output
    assert "was a stream" in launch(FIT, tmp_path).output
    [result] = launch(FIT, tmp_path, options={"resume": {"skip": ["data"]}}).finished
    assert result["counters"] == [3, 14]


def test_refusals(launch, tmp_path):
    [errors] = launch("lightning_jobs.refusals", tmp_path).finished
    expected = {
        "strategy": "does not support Lightning's strategy Elsewhere",
        "callback": "StochasticWeightAveraging, which swaps",
        "twice": "one CheckpointCallback",
        "option": "Did you mean 'every'",
        "resume option": "Did you mean 'tag'",
        "dataloader_iter": "training_step(dataloader_iter)",
        "own iteration": "OwnIteration has an __iter__ of its own",
        "generator": "can be read only once",
        "two streams": "map-style",
        "ckpt_path": "takes no ckpt_path",
        "changed": "lacks or has changed fit_loop.on_advance_end()",
    }
    assert {name: text for name, text in errors.items() if expected[name] not in text} == {}
    assert relume.checkpoints(tmp_path / "run") == []


def test_only_real_training_is_saved(launch, tmp_path):
    assert launch("lightning_jobs.beside_training", tmp_path).finished == [[False, [4], True, False]]


def test_a_fit_leaves_nothing_behind(launch, tmp_path):
    assert launch("lightning_jobs.as_a_guest", tmp_path).finished == [[]]


def test_manual_page(launch, tmp_path):
    assert launch("lightning_jobs.manual_page", tmp_path).finished == [relume.open(tmp_path / "runs/demo").step]


@pytest.mark.parametrize("package", ["lightning", "transformers"])
def test_missing_package_names_its_extra(launch, tmp_path, package):
    [error] = launch("lightning_jobs.without", tmp_path, package=package, module=f"relume.{package}").finished
    assert f"'.[{package}]'" in error
