"""import, from what Accelerate, DeepSpeed, Orbax and Flax have written, into jobs that train on."""

import shutil
from functools import partial

import pytest

BF16 = {"bf16": {"enabled": True}}


@pytest.fixture
def imported(launch, tmp_path):
    def run(source, *options, code=0, to="imported"):
        [[found, out, err]] = launch("import_jobs.command", tmp_path, words=["import", source, to, *options]).finished
        assert found == code, err
        assert (tmp_path / to).exists() == (code == 0)
        return err if code else out

    return run


@pytest.fixture
def goes_on(launch, imported, tmp_path):
    """Checks that the import leads to the old job's end. Returns what the import printed."""

    def check(job, ranks=1, source="old", **arguments):
        old = launch(f"import_jobs.{job}", tmp_path, ranks, is_old=True, **arguments).finished
        notes = imported(source)
        assert "Imported as step 3" in notes
        assert launch(f"import_jobs.{job}", tmp_path, ranks, is_old=False, **arguments).finished == old
        return notes

    return check


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (1, {"stage": 0}),
        (2, {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}, **BF16}),
        (1, {"stage": 1, "is_scaled": True}),
        (3, {"stage": 2, **BF16}),
        (2, {"stage": 2, "zero_options": {"round_robin_gradients": True}}),
        (2, {"stage": 3}),
    ],
)
def test_zero(goes_on, ranks, arguments):
    notes = goes_on("zero", ranks, **arguments)
    assert "and not global_step2" in notes and "metrics: epoch." in notes and "ds_config, seen" in notes


def test_zero_3_goes_on_at_another_stage_and_needs_every_rank(launch, imported, tmp_path):
    old = launch("import_jobs.zero", tmp_path, 3, stage=3, is_old=True, total=3, **BF16).finished[0]
    folder = tmp_path / "old/global_step3"
    file = folder / "zero_pp_rank_1_mp_rank_00_model_states.pt"
    imported(str(file))
    new = launch("import_jobs.zero", tmp_path, 2, stage=2, is_old=False, total=3, **BF16).finished[1]
    assert new | {"trained": None} == old
    shutil.copy(file, tmp_path / "alone.pt")
    assert "empty placeholders" in imported("alone.pt", code=2, to="refused")
    (folder / "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    assert "rank_2_mp_rank_00_optim_states.pt is missing" in imported("old", code=2, to="refused")
    (folder / "mp_rank_01_model_states.pt").touch()
    assert "tensor, pipeline or expert parallelism" in imported("old", code=2, to="refused")


def test_a_trainer_under_zero_3(goes_on):
    goes_on("trainer", 2, "out/checkpoint-3")


@pytest.mark.parametrize(("ranks", "size"), [(1, 12), (2, 27)])
def test_a_trainer_keeps_its_dropout_and_its_order(launch, imported, tmp_path, ranks, size):
    job = partial(launch, "import_jobs.with_dropout", tmp_path, ranks, size=size)
    old = job(is_old=True).finished
    imported("out/checkpoint-3")
    assert any(job(is_old=False, stop=(7, 6)).codes)
    assert job(is_old=False).finished == old


@pytest.mark.parametrize(
    ("ranks", "way"), [(1, "safetensors"), (2, "bin"), (1, "zero"), (2, "FULL_STATE_DICT"), (2, "SHARDED_STATE_DICT")]
)
def test_accelerate(goes_on, ranks, way):
    notes = goes_on("accelerated", ranks, way=way)
    assert ("random_states_0.pkl" in notes) == (ranks > 1)


def test_flax_msgpack(goes_on, imported, tmp_path):
    goes_on("linen", way="msgpack")
    (tmp_path / "cut").write_bytes((tmp_path / "old").read_bytes()[:-9])
    assert "can't be read as Flax's msgpack" in imported("cut", code=2, to="refused")


def test_orbax(goes_on, imported, tmp_path):
    assert "and not 2" in goes_on("linen", way="orbax")
    for name in ("d", "ocdbt.process_0"):
        shutil.rmtree(tmp_path / "old/3/default" / name)
    assert "can't be read as Orbax's" in imported("old/3", code=2, to="refused")


def test_nnx_objects_among_other_items_of_orbax(goes_on, imported):
    assert "neither pytrees nor JSON: key/" in goes_on("nnx_objects", source="old/3")
    assert "Not taken: state/optimizer, seen" in imported("old", "--take", "model=state/model", to="part")
