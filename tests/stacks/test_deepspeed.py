import pytest

import relume
from tests.stacks.released import unpack

TRAIN = "deepspeed_jobs.train"
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"zero_options": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
DEALT = {"zero_options": {"round_robin_gradients": True}, **BF16}
CASES = {
    "stage 0": (2, {"stage": 0}),
    "stage 0, its optimizer tracked": (1, {"stage": 0, "also": "client"}),
    "stage 1": (2, {"stage": 1, "also": "wrapper", **BF16}),
    "stage 1, fp32 gradients": (2, {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}, **BF16}),
    "stage 2": (3, {"stage": 2, "also": "client"}),
    "stage 2, offloaded": (2, {"stage": 2, **OFFLOAD, **BF16}),
    "stage 3": (3, {"stage": 3, "also": "client", **BF16}),
    "stage 3, in fp32": (2, {"stage": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_killed_runs_are_exact(check_exact, case):
    ranks, arguments = CASES[case]
    whole = check_exact(TRAIN, [(3, 2)], ranks, **arguments)
    assert whole[0]["warnings"] == [] and whole[0]["contents"]["steps"] == 6


def test_the_loss_scale_comes_back(check_exact):
    assert check_exact(TRAIN, [(5, 4)], stage=2, is_scaled=True)[0]["scale"] > 4


def test_a_save_between_two_micro_batches_is_put_off(check_exact, tmp_path):
    check_exact(TRAIN, [(5, 4)], 2, stage=2, accumulation=2, options={"every": 3})


@pytest.mark.parametrize(("before", "after"), [((2, 2), (3, 3)), ((3, 3), (2, 1))])
def test_it_loads_on_other_ranks_at_another_stage_and_for_inference(launch, tmp_path, before, after):
    saved = launch(TRAIN, tmp_path, before[0], stage=before[1], total=4, **BF16).finished[0]
    assert launch("deepspeed_jobs.for_inference", tmp_path).finished == [saved["contents"]["weights"]]
    assert "(engine)" not in relume.open(tmp_path / "run")["model"]
    for loaded in launch(TRAIN, tmp_path, after[0], stage=after[1], total=4, seed=9, **BF16).finished:
        assert loaded["contents"] == saved["contents"] and loaded["warnings"] == []
    assert launch(TRAIN, tmp_path, after[0], stage=after[1], **BF16).finished[0]["contents"]["steps"] == 6


@pytest.mark.parametrize("stage", [2, 3])
def test_a_fine_tune_goes_on_from_the_loaded_weights(launch, tmp_path, stage):
    for built, loaded in launch("deepspeed_jobs.fine_tune", tmp_path, 2, stage=stage).finished:
        assert built == loaded


def test_a_rollback_drops_the_gradients_under_way(launch, tmp_path):
    for found in launch("deepspeed_jobs.rolled_back", tmp_path, 2).finished:
        assert [first == second for first, second in found] == [True] * 6


@pytest.mark.parametrize("stage", [0, 2])
def test_a_changed_rate_is_named_and_can_be_taken(launch, tmp_path, stage):
    launch(TRAIN, tmp_path, stage=stage, total=2).finished  # noqa: B018
    [kept] = launch(TRAIN, tmp_path, stage=stage, total=2, rate=0.5).finished
    assert "stays 0.05, not 0.5" in kept["warnings"][0]
    [taken] = launch(TRAIN, tmp_path, stage=stage, total=2, rate=0.5, resume={"settings": "new"}).finished
    assert taken["contents"]["rate"] == pytest.approx([0.5 * 0.81] * 2)


def test_what_would_not_resume_is_refused_or_named(launch, tmp_path):
    [found] = launch("deepspeed_jobs.misuses", tmp_path).finished
    assert "holds unsynced gradients" in found["mid step"]
    assert "Track the wrapper or engine" in found["inner module"][0]
    assert "Track the engine" in found["wrapper alone"]
    assert "16-bit weights at stage 0" in found["stage 0"]
    assert "single_partition_of_fp32_groups" in found["changed"] and "Install deepspeed==" in found["changed"]


def test_the_manual(launch, tmp_path):
    assert launch("deepspeed_jobs.manual_page", tmp_path).finished == [20]


def test_a_run_of_format_1_gives_its_weights_and_says_what_it_lacks(launch, tmp_path):
    [expected] = unpack("deepspeed", tmp_path)
    [found] = launch(TRAIN, tmp_path, stage=0, also="client").finished
    assert found["contents"]["weights"] == expected["contents"]["weights"]
    assert ["lacks the fp32 weights, moments and counters" in each for each in found["warnings"]] == [True]


def test_a_run_of_format_2_is_loaded_whole(launch, tmp_path):
    expected = unpack("deepspeed", tmp_path, 2)
    assert launch(TRAIN, tmp_path, 2, stage=3, also="client", **BF16).finished == expected


def test_a_run_of_format_2_with_round_robin_goes_on_as_it_was_and_then_on_any_layout(launch, tmp_path):
    expected = unpack("round-robin", tmp_path, 2)
    for ranks, config in [(3, DEALT), (2, BF16)]:
        error = launch("deepspeed_jobs.loaded", tmp_path, ranks, stage=2, **config).finished[0]
        assert "on 2 ranks with round_robin_gradients" in error
    # What 0.2 holds once it has loaded this run. Later steps can't be compared by bits, which depend on the CPU.
    restored = {
        "weights": "2ca5b1ba163d299c8e64c504d3407528",
        "fp32": "81876fc6a05e4b1b2275892d6995b0bf",
        "moments": "d49f40cce46cad03a16ca66b582f30ae",
    }
    for found in launch(TRAIN, tmp_path, 2, stage=2, total=2, **DEALT).finished:
        assert found["contents"].items() >= restored.items()
    resumed = launch(TRAIN, tmp_path, 2, stage=2, **DEALT).finished
    for found, whole in zip(resumed, expected, strict=True):
        assert found["losses"] == pytest.approx(whole["losses"], rel=0.02) and found["warnings"] == []
        assert (found["samples"], found["contents"]["rate"]) == (whole["samples"], whole["contents"]["rate"])
    for ranks, config in [(3, DEALT), (2, BF16)]:
        for found in launch("deepspeed_jobs.loaded", tmp_path, ranks, stage=2, **config).finished:
            assert found == {"weights": resumed[0]["contents"]["weights"], "fits": True, "warnings": []}


def test_a_run_of_format_2_without_round_robin_goes_on_with_it(launch, tmp_path):
    unpack("deepspeed", tmp_path, 2)
    for found in launch(
        "deepspeed_jobs.loaded", tmp_path, 2, stage=2, resume={"skip": ["optimizer"]}, **DEALT
    ).finished:
        assert found["fits"] and found["warnings"] == []
