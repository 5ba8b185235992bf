"""save_checkpoint and load_checkpoint."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import relume
from relume._storage import Folder
from relume.torch import _functions, load_checkpoint, save_checkpoint
from tests.support.processes import ROOT, torch_ranks
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Job, draws, frozen, network, rank, seed_all
from tests.torch.test_exact import Drifting, warm_up_then_cosine


class Balancer:
    def __init__(self):
        self.bias, self.updates = torch.zeros(4), 0

    def update(self):
        self.bias += torch.randn(4)
        self.updates += 1

    def state_dict(self):
        return {"bias": self.bias, "updates": self.updates}

    def load_state_dict(self, state):
        self.bias, self.updates = state["bias"], state["updates"]


class Trainer(Job):
    def __init__(self, model=lambda: network(Drifting()), steps=0):
        super().__init__(model, scheduler=warm_up_then_cosine)
        self.parts = self.model, self.optimizer, self.objects["scheduler"]
        self.balancers = self.objects["balancers"] = {1: Balancer(), 3: Balancer()}
        for step in range(steps):
            self.step(step)

    def step(self, step):
        super().step(step)
        for balancer in self.balancers.values():
            balancer.update()

    def save(self, folder, step=2, **options):
        states = {index: each.state_dict() for index, each in self.balancers.items()}
        return save_checkpoint(folder, *self.parts, step, 1, 0.5, states, **options)

    def load(self, path, **options):
        return load_checkpoint(path, *self.parts, self.balancers, **options)


def script(folder, until, seed, group):
    """With group="self", DDP's rank 0 saves for all."""
    seed_all(10 * seed + rank())
    trainer = Trainer(lambda: DistributedDataParallel(network())) if dist.is_initialized() else Trainer()
    path = folder / "checkpoint_latest.pt"
    done = trainer.load(path, group=group)["global_step"] if path.exists() else 0
    start, steps = trainer.live(), list(range(done + 1, until + 1))
    for step in steps:
        trainer.step(step)
    if group is None or rank() == 0:
        trainer.save(folder, until, group=group)
    return {"steps": steps, "start": start, "end": trainer.live(), "draws": draws()}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "group"), [(0, "self"), (3, None)])
def test_a_script_resumes_exactly(tmp_path, ranks, group):
    whole = torch_ranks(ranks, script, tmp_path / "whole", 8, 0, group)
    attempts = [
        torch_ranks(ranks, script, tmp_path / "run", until, seed, group) for seed, until in enumerate([2, 5, 8])
    ]
    assert [each[0]["steps"] for each in attempts] == [[1, 2], [3, 4, 5], [6, 7, 8]]
    for last, expected in zip(attempts[-1], whole, strict=True):
        assert (last["end"], last["draws"]) == (expected["end"], expected["draws"])


@pytest.mark.slow
def test_one_rank_may_save_alone_for_all_to_load(tmp_path):
    saved = torch_ranks(2, script, tmp_path, 2, 0, "self")[0]
    for loaded in torch_ranks(2, script, tmp_path, 3, 1, "self"):
        assert (loaded["steps"], loaded["start"]) == ([3], saved["end"])


def draws_after_loads(folder):
    """By who saved and who loads: "saved" or "kept", for the generators that this rank then has."""
    model, found = network(), {}
    for name, savers, saving, loading in [
        ("rank 0 for all", [0], "self", "self"),
        ("rank 0 for the group", [0], "self", None),
        ("rank 1 for all", [1], "self", "self"),
        ("the group for each", [0, 1], None, "self"),
        (f"each for itself/{rank()}", [0, 1], "self", "self"),
        (f"each for itself, with no note of the rank/{rank()}", [0, 1], "self", "self"),
        ("rank 0 for all, with no note of the rank", [0], "self", "self"),
    ]:
        seed_all(rank())
        torch.rand(3)
        with pytest.MonkeyPatch.context() as patch:
            if "no note" in name:
                patch.setattr(_functions, "_SAVERS", "other")
            if rank() in savers:
                save_checkpoint(folder / name, model, None, None, 1, 0, 0.5, group=saving)
        outcomes = {repr(draws()): "saved"}
        seed_all(rank())
        outcomes[repr(draws())] = "kept"
        seed_all(rank())
        dist.barrier()
        load_checkpoint(folder / name / "checkpoint_latest.pt", model, group=loading)
        found[name] = outcomes.get(repr(draws())), "saved" if rank() in savers else "kept"
    return found


@pytest.mark.slow
def test_a_rank_gets_its_own_generators_back_or_keeps_those_that_it_has(tmp_path):
    for found in torch_ranks(2, draws_after_loads, tmp_path):
        assert {name: got for name, (got, _) in found.items()} == {name: due for name, (_, due) in found.items()}


def test_a_rank_is_known_from_its_launcher_before_it_has_a_group(tmp_path, monkeypatch):
    path = save_checkpoint(tmp_path, model := network(), None, None, 1, 0, 0.5)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    before = torch.manual_seed(torch.initial_seed()).get_state()
    load_checkpoint(path, model)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("reader", "seed"), [(0, 10), (1, 11), (2, 99)])
def test_load_into_gives_a_rank_no_other_ranks_generator(tmp_path, monkeypatch, reader, seed):
    def body(group):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(state={"noise": torch.Generator().manual_seed(10 + group.rank), "count": 5})
            ckpt.save(1)

    run_ranks(2, body)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", str(reader))
    relume.open(tmp_path).load_into(state=(state := {"noise": torch.Generator().manual_seed(99), "count": 0}))
    assert (state["noise"].initial_seed(), state["count"]) == (seed, 5)


def test_the_result(tmp_path):
    saved = Trainer(steps=2)
    path = saved.save(str(tmp_path / "new" / "folder"), best_loss=0.25, tag="best")
    generator = frozen(torch.get_rng_state())
    assert list(path.parent.iterdir()) == [path] == [tmp_path / "new" / "folder" / "checkpoint_best.pt"]
    result = Trainer().load(str(path))
    assert [result[key] for key in ("global_step", "epoch", "loss", "best_loss")] == [2, 1, 0.5, 0.25]
    assert frozen(result["model_state_dict"]) == frozen(saved.model.state_dict())
    assert frozen(result["scheduler_state_dict"]) == frozen(saved.objects["scheduler"])
    assert frozen(result["load_balancer_states"]) == frozen(saved.balancers)
    moments = list(result["optimizer_state_dict"]["state"].values())
    assert frozen(moments) == frozen(list(saved.optimizer.state.values()))
    assert {"python", "numpy", "torch"} <= set(result["rng"])
    assert frozen(result["rng"]["torch"]) == generator == frozen(torch.get_rng_state())
    assert len(dict(result)) == len(result) == 9
    assert "other" not in result and result.get("other") is None


def test_the_saved_states_load_into_stock_objects(tmp_path):
    saved, fresh = Trainer(network, steps=2), Trainer(network)
    result = load_checkpoint(saved.save(tmp_path), network())
    for name in ("model", "optimizer", "scheduler"):
        fresh.objects[name].load_state_dict(result[f"{name}_state_dict"])
        assert frozen(fresh.objects[name]) == frozen(saved.objects[name])


def test_all_but_the_model_is_optional(tmp_path):
    saved, model = network(), network()
    result = load_checkpoint(save_checkpoint(tmp_path, saved, None, None, 0, 0, torch.tensor(math.nan)), model)
    assert frozen(model) == frozen(saved)
    assert math.isnan(result["loss"]) and result["best_loss"] == math.inf
    assert result["optimizer_state_dict"] is result["scheduler_state_dict"] is result["load_balancer_states"] is None


def test_map_location_places_the_states(tmp_path):
    path = Trainer(steps=1).save(tmp_path)
    fresh = Trainer()
    assert fresh.load(path, map_location="meta")["model_state_dict"]["0.weight"].is_meta
    assert not fresh.model[0].weight.is_meta


def test_saving_over_a_checkpoint_needs_no_load_and_leaves_one(tmp_path):
    Trainer(steps=1).save(tmp_path, 9)
    other, fresh = Trainer(network, steps=2), Trainer(network)
    path = other.save(tmp_path, 2)
    assert [each.step for each in relume.checkpoints(path)] == [2]
    moved = path.rename(tmp_path / "elsewhere.pt")
    assert fresh.load(moved)["global_step"] == 2
    assert fresh.live() == other.live()


def test_the_path_appears_with_its_first_commit_and_outlasts_a_failed_save(tmp_path, monkeypatch):
    trainer, path, create = Trainer(steps=1), tmp_path / "checkpoint_latest.pt", Folder.create

    def full(folder, name, *rest):
        if name.endswith(".safetensors"):
            raise OSError(28, "No space left on device")
        return create(folder, name, *rest)

    def fail_to_save():
        with monkeypatch.context() as patch, pytest.raises(relume.SaveError, match="No space left"):
            patch.setattr(Folder, "create", full)
            trainer.save(tmp_path, 7)

    fail_to_save()
    assert not path.exists()
    with pytest.raises(FileNotFoundError, match=r"checkpoint_latest\.pt"):
        trainer.load(path)
    trainer.save(tmp_path, 1)
    fail_to_save()
    assert trainer.load(path)["global_step"] == 1


def test_an_old_torch_file_is_never_destroyed(tmp_path):
    trainer, path = Trainer(), tmp_path / "checkpoint_latest.pt"
    torch.save({"old": 2}, path)
    torch.save({"old": 1}, f"{path}.old")
    with pytest.raises(relume.CheckpointError, match=r"torch\.load"):
        trainer.load(path)
    with pytest.warns(relume.CheckpointWarning, match=r"\.pt\.old1"):
        trainer.save(tmp_path)
    assert [torch.load(f"{path}.{suffix}") for suffix in ("old", "old1")] == [{"old": 1}, {"old": 2}]
    assert trainer.load(path)["global_step"] == 2


@pytest.mark.parametrize("fault", ["model", "optimizer", "more balancers", "fewer balancers", "no balancers"])
def test_loading_is_strict_and_a_mismatch_changes_nothing(tmp_path, fault):
    saved = Trainer(network, steps=1)
    fresh = Trainer(lambda: network(torch.nn.LayerNorm(WIDTH))) if fault == "model" else Trainer(network)
    if fault == "optimizer":
        saved.parts = saved.model, None, saved.parts[2]
    path = save_checkpoint(tmp_path, *saved.parts, 1, 0, 0.5) if fault == "no balancers" else saved.save(tmp_path)
    if fault == "more balancers":
        fresh.balancers[5] = Balancer()
    elif fault == "fewer balancers":
        del fresh.balancers[3]
    before = fresh.live()
    with pytest.raises(relume.MismatchError, match=fault.split()[-1]):
        fresh.load(path)
    assert fresh.live() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tag": "a/b"}, "tag"), ({"tag": ""}, "tag"), ({"step": -1}, "step"), ({"step": 1.5}, "step")],
)
def test_a_wrong_argument_is_named(tmp_path, options, message):
    with pytest.raises(relume.CheckpointError, match=message):
        Trainer().save(tmp_path, **options)
    assert not list(tmp_path.glob("checkpoint_*"))


def test_the_manuals_example_runs_twice(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "exact-resume.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    first, second = {}, {}
    for names in (first, second):
        exec("\n".join(blocks), names)
    assert first["ckpt"].restored is None and second["ckpt"].restored.step == 30
    assert "step" not in second and second["stats"] == {"samples": 300}
    assert frozen(second["model"]) == frozen(first["model"])
