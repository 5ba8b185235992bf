import pytest
import torch


@pytest.mark.parametrize(("bits", "optimizer"), [(4, "adamw_bnb_8bit"), (8, "adamw_torch"), (4, "lion_32bit")])
def test_qlora_is_exact_and_its_base_is_written_once(check_exact, launch, tmp_path, bits, optimizer):
    [whole] = check_exact("trainer_jobs.qlora", [(3, 2)], bits=bits, optimizer=optimizer)
    assert whole["warnings"] == []
    launch("trainer_jobs.qlora", tmp_path / "again", bits=bits, optimizer=optimizer).finished  # noqa: B018
    first, second = torch.load(tmp_path / "again/written")
    # The embeddings, and seven packed layers with their scales.
    assert first - second > (2 * 128 * 4 + 7 * (128 * bits // 8 + 4)) * 128
    # Its scales come from the checkpoint, and not from the base that the script has loaded.
    assert launch("trainer_jobs.qlora", tmp_path / "again", bits=bits, optimizer=optimizer, base=1).finished == [whole]


@pytest.mark.parametrize(("kind", "ranks"), [("SFT", 1), ("DPO", 1), ("GRPO", 1), ("GRPO", 2)])
def test_trl_is_exact(check_exact, kind, ranks):
    assert check_exact("trainer_jobs.reinforced", [(4, 3)], ranks, kind=kind)[0]["warnings"] == []


def test_a_moving_reference_model_under_zero_3(check_exact):
    assert check_exact("trainer_jobs.reinforced", [(4, 3)], 2, kind="DPO", stage=3)[0]["warnings"] == []


@pytest.mark.parametrize(
    ("way", "has_lora"),
    [*((way, False) for way in ("fsdp1", "fsdp2", 1, 2, 3)), ("fsdp1", True), ("fsdp2", True), (3, True)],
)
def test_sharded_training_is_exact_and_reshards(check_exact, launch, tmp_path, way, has_lora):
    whole = check_exact("trainer_jobs.sharded", [(3, 2)], 2, way=way, has_lora=has_lora)[0]
    assert whole["warnings"] == [] and whole["steps"] == 4
    other = launch("trainer_jobs.sharded", tmp_path / "cut", 3, way=way, has_lora=has_lora, seed=1)
    assert other.finished[0]["weights"] == whole["weights"] and "nothing is left to train" in other.output


def test_accelerate_with_fsdp2_is_exact_and_reshards(check_exact, launch, tmp_path):
    whole = check_exact("trainer_jobs.accelerated", [(3, 2)], 2)[0]
    assert whole["warnings"] == []
    assert launch("trainer_jobs.accelerated", tmp_path / "cut", 3, seed=1).finished[0] == whole
