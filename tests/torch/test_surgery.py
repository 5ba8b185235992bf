"""`skip`, `rename`, `grow` and `init_only`."""

import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import relume
from relume._engine.restore.matching import RestoreRequest
from tests.support.alone import heard, run
from tests.support.processes import ROOT, torch_ranks
from tests.support.ranks import run_ranks
from tests.support.sharded import full, mesh, said
from tests.support.training import frozen


def build(words=4, body="body", head=2, kind=torch.optim.AdamW, wrap=lambda model: model):
    parts = {"words": nn.Embedding(words, 3), body: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))}
    model = wrap(nn.Sequential(OrderedDict(parts | ({"head": nn.Linear(3, head)} if head else {}))))
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}


def train(folder, job, total, **options):
    def step(step):
        job["model"](torch.randint(4, (8,))).square().mean().backward()
        job["optimizer"].step()
        job["optimizer"].zero_grad()

    return run(folder, job, total, step, **options)


def part(job, name):
    """A submodule's values, and its optimizer state."""
    module = job["model"].get_submodule(name)
    return frozen([module, [job["optimizer"].state.get(each) for each in module.parameters()]])


@pytest.fixture
def base(tmp_path):
    train(tmp_path, job := build(), 2)
    return job


@pytest.mark.parametrize("skip", ["model/head", "model.head", "*/head", "model/head/*", "model/h*d/"])
@pytest.mark.parametrize("head", [0, 2, 5])
def test_a_skipped_part_keeps_its_start_and_has_no_optimizer_state(tmp_path, base, skip, head):
    job = build(head=head)
    before = head and part(job, "head")
    with said() as lines:
        assert not train(tmp_path, job, 2, skip=[skip])
    assert part(job, "body") == part(base, "body") and (head and part(job, "head")) == before
    assert "loaded: model, optimizer" in lines and any(re.match("dropped.*model/head.weight", each) for each in lines)


def test_a_path_skips_inside_containers_and_settings(tmp_path):
    run(tmp_path, {"state": {"a": 1, "b": [1, 2], "old": 3}}, 1)
    run(
        tmp_path, {"state": (state := {"a": 0, "b": [0, 0], "new": 0})}, 1, skip=["state/b/1", "state/old", "state/new"]
    )
    assert state == {"a": 1, "b": [1, 0], "new": 0}


def test_a_rename_carries_optimizer_state_and_can_stay_in_the_script(tmp_path, base):
    options = {"rename": {"model/body": "model/trunk"}}
    assert not train(tmp_path, job := build(body="trunk"), 2, **options)
    assert part(job, "trunk") == part(base, "body")
    train(tmp_path, job := build(body="trunk"), 3, **options)
    assert not train(tmp_path, again := build(body="trunk"), 3, **options)
    assert frozen(again) == frozen(job)


def test_a_module_moves_into_another_and_out_of_it(tmp_path, base):
    job = build(wrap=lambda model: nn.ModuleDict({"inner": model}))
    run(tmp_path, job, 3, rename={"model": "model/inner"})
    assert part(job, "inner.body") == part(base, "body")
    run(tmp_path, {"net": (flat := build())["model"], "optimizer": flat["optimizer"]}, 3, rename={"model/inner": "net"})
    assert frozen(flat) == frozen(base)
    relume.open(tmp_path, rename={"model/inner/body": "body"}).load_into(body=(body := build()["model"].body))
    assert frozen(body) == frozen(base["model"].body)


def test_layers_move_up_once(tmp_path):
    def layers(count):
        return {"model": nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))}

    run(tmp_path, old := layers(2), 1)
    options = {"rename": {"model/0": "model/1", "model/1": "model/2"}}
    run(tmp_path, new := layers(3), 2, skip=["model/0"], **options)
    run(tmp_path, again := layers(3), 2, **options)
    relume.open(tmp_path, **options).load_into(**(read := layers(3)))
    assert frozen(new["model"][1:]) == frozen(old["model"]) and frozen(again) == frozen(read) == frozen(new)


def triplets(widths=(2, 2, 2), trained="abc"):
    model = nn.ModuleDict({name: nn.Linear(1, width) for name, width in zip("abc", widths, strict=True)})
    parameters = [each for name in trained for each in model[name].parameters()]
    return {"model": model, "optimizer": torch.optim.Adam(parameters)}


def tune(folder, job, total, **options):
    """Returns the parts a, b and c as the job has them in the end."""

    def step(step):
        sum(each(torch.randn(1)).square().sum() for each in job["model"].values()).backward()
        job["optimizer"].step()
        job["optimizer"].zero_grad()

    run(folder, job, total, step, **options)
    return [part(job, name) for name in "abc"]


SWAP = {"model/a": "model/b", "model.b": "model.a"}
MOVES = {
    "swap": ({"rename": SWAP}, [1, 0, 2]),
    "rotation": ({"rename": {"model/a": "model/b", "model/b": "model/c", "model/c": "model/a"}}, [2, 0, 1]),
    "chain": ({"rename": {"model/a": "model/b", "model/b": "model/c"}, "skip": ["model/a"]}, [None, 0, 1]),
}


@pytest.mark.parametrize("kind", MOVES)
@pytest.mark.parametrize("start", ["own", "init_from", "init_only", "afresh"])
def test_parts_change_places_once_though_the_names_stay(tmp_path, kind, start):
    options, sources = MOVES[kind]
    if start.startswith("init"):
        options = options | {"init_from": tmp_path / "other"}
        options |= {"init_only": ["model", "optimizer"]} if start == "init_only" else {}
    if start != "afresh":
        old = tune(options.get("init_from", tmp_path / "run"), triplets(), 2)
        new = tune(tmp_path / "run", triplets(), 0 if start == "init_only" else 2, **options)
        assert [old.index(each) if each in old else None for each in new] == sources
    for total in (3, 4):
        trained = tune(tmp_path / "run", triplets(), total, **options)
        assert tune(tmp_path / "run", triplets(), total, **options)[1:] == trained[1:]


def test_a_swap_is_made_again_only_after_a_save_without_it(tmp_path):
    tune(tmp_path, triplets(), 1)
    tune(tmp_path, triplets(), 2, rename=SWAP)
    a, b, c = tune(tmp_path, triplets(), 3)
    assert tune(tmp_path, triplets(), 3, rename=SWAP) == [b, a, c]
    relume.open(tmp_path, rename=SWAP).load_into(**(job := triplets()))
    assert [part(job, name) for name in "abc"] == [b, a, c]


def test_moves_that_do_not_fit_are_refused_and_not_passed_over(tmp_path):
    tune(tmp_path, triplets(trained="a"), 1)
    with pytest.raises(relume.MismatchError, match="optimizer"):
        tune(tmp_path, triplets(trained="a"), 1, rename=SWAP)
    with pytest.raises(relume.MismatchError, match=r"model/a.* is not in the checkpoint"):
        relume.open(tmp_path, rename=MOVES["chain"][0]["rename"]).load_into(model=triplets()["model"])


@pytest.mark.parametrize(("kind", "widths"), [("swap", (2, 3, 2)), ("chain", (2, 2, 2))])
def test_moves_that_an_earlier_release_has_made_are_not_made_again(tmp_path, monkeypatch, kind, widths):
    options, _ = MOVES[kind]
    with monkeypatch.context() as patch:
        patch.setattr(RestoreRequest, "note_renames", lambda request: None)
        tune(tmp_path, triplets((widths[1], widths[0], 2)), 1)
        saved = tune(tmp_path, triplets(widths), 2, **options)
    assert tune(tmp_path, triplets(widths), 2, **options)[1:] == saved[1:]


def swaps_on_ranks(folder, total):
    job = triplets()
    job["model"] = DistributedDataParallel(nn.Sequential(OrderedDict(job["model"])))
    job["model"].module.a.requires_grad_(False)
    run(folder, job, total, rename=SWAP if total > 1 else None)
    return [frozen(each) for each in job["model"].module]


@pytest.mark.slow
def test_a_swap_is_made_once_on_any_number_of_ranks(tmp_path):
    a, b, c = torch_ranks(2, swaps_on_ranks, tmp_path, 1)[0]
    for ranks, total in ((2, 2), (3, 3)):
        assert torch_ranks(ranks, swaps_on_ranks, tmp_path, total) == [[b, a, c]] * ranks


def test_keys_of_a_dict_are_renamed(tmp_path):
    run(tmp_path, {"state": {"old": {"u": np.ones(2)}}}, 1)
    run(tmp_path, {"state": (state := {"new": {"u": np.zeros(2)}})}, 1, rename={"state/old": "state/new"})
    assert list(state) == ["new"] and state["new"]["u"].tolist() == [1, 1]


def test_a_path_that_cannot_move_says_so(tmp_path):
    run(tmp_path, {"state": {1: 2}}, 1)
    with pytest.raises(relume.CheckpointError, match="only names and string keys"):
        run(tmp_path, {"state": {"one": 0}}, 1, rename={"state/[1]": "state/one"})


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_growth_keeps_the_new_rows_and_zeroes_their_state(tmp_path, kind):
    train(tmp_path, base := build(kind=kind), 2)
    job = build(words=7, kind=kind)
    old, new = base["model"].words.weight, job["model"].words.weight
    expected = torch.cat([old, new[4:]]).detach()
    assert not train(tmp_path, job, 2, grow=["model/words"])
    assert torch.equal(new, expected)
    for key, saved in base["optimizer"].state[old].items():
        is_by_rows = saved.shape[:1] == (4,)
        assert torch.equal(
            job["optimizer"].state[new][key], nn.functional.pad(saved, (0, 0, 0, 3)) if is_by_rows else saved
        )
    train(tmp_path, job := build(words=7, kind=kind), 3, grow=["model/words"])
    train(tmp_path, again := build(words=7, kind=kind), 3, grow=["model/words"])
    assert frozen(again) == frozen(job)


def test_a_tied_weight_grows_under_either_name(tmp_path):
    def tied(words):
        job = build(words, head=words)
        job["model"].head.weight, job["model"].head.bias = job["model"].words.weight, None
        return job | {"optimizer": torch.optim.AdamW(job["model"].parameters())}

    train(tmp_path, base := tied(4), 1)
    train(tmp_path, job := tied(6), 1, grow=["model/head"])
    assert torch.equal(job["model"].words.weight[:4], base["model"].words.weight)


def test_skipping_one_name_of_an_array_that_is_loaded_under_another_warns(tmp_path):
    run(tmp_path, {"state": dict.fromkeys("ab", np.ones(2))}, 1)
    (warning,) = run(tmp_path, {"state": dict.fromkeys("ab", np.zeros(2))}, 1, skip=["state/b"])
    assert "state/b was to be left as it is, but it is the same array as state/a" in warning


def test_each_rank_may_skip_its_own(tmp_path):
    def job(group, value):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(log=(log := [value]))
            ckpt.save(ckpt.resume(skip=["log"] * group.rank) + 1)
        return log

    run_ranks(2, lambda group: job(group, 1))
    with heard():
        assert run_ranks(2, lambda group: job(group, 0)) == [[1], [0]]


def test_a_masked_array_grows(tmp_path):
    run(tmp_path, {"sea": np.ma.array([1.0, 2], mask=[0, 1])}, 1)
    assert not run(tmp_path, {"sea": (sea := np.ma.zeros(3))}, 1, grow=["sea"])
    assert sea.tolist() == [1, None, 0]


def test_a_shard_grows_along_both_axes_on_other_ranks(tmp_path):
    def job(group, whole, **options):
        first, last = (len(whole) * each // group.size for each in (group.rank, group.rank + 1))
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(grid=relume.Shard(local := whole[first:last].copy(), offset=[first, 0], shape=whole.shape))
            ckpt.save(ckpt.resume(**options) + 1)
        return local

    small, large = np.arange(6.0).reshape(3, 2), np.full((6, 3), -1.0)
    run_ranks(2, lambda group: job(group, small))
    found = np.concatenate(run_ranks(3, lambda group: job(group, large, grow=["grid"])))
    large[:3, :2] = small
    assert np.array_equal(found, large)


def _sharded(folder, total, shape, options):
    job = build(**shape, wrap=lambda model: fully_shard(model, mesh=mesh(dp=dist.get_world_size())))
    assert not train(folder, job, total, **options)
    state = job["optimizer"].state
    return {
        name: (full(each).numpy(), each in state and full(state[each]["exp_avg"]).numpy())
        for name, each in job["model"].named_parameters()
    }


@pytest.mark.slow
def test_all_three_on_fsdp_and_another_number_of_ranks(tmp_path):
    old = torch_ranks(2, _sharded, tmp_path, 2, {}, {})[0]
    options = {"grow": ["model/words"], "rename": {"model/body": "model/trunk"}, "skip": ["model/head"]}
    new = torch_ranks(3, _sharded, tmp_path, 2, {"words": 9, "body": "trunk", "head": 5}, options)[0]
    np.testing.assert_array_equal(new["trunk.0.weight"], old["body.0.weight"])
    np.testing.assert_array_equal([each[:4] for each in new["words.weight"]], old["words.weight"])
    assert not new["words.weight"][1][4:].any() and new["words.weight"][0][4:].all() and new["head.weight"][1] is False


def test_a_fine_tune_starts_at_zero_and_is_safe_to_requeue(tmp_path, base):
    options = {"init_from": tmp_path, "init_only": ["model"], "skip": ["model/head"], "step": 2}
    found = {}
    for name, stops in {"whole": [4], "cut": [0, 2, 4]}.items():
        for total in stops:
            torch.manual_seed(0)
            assert not train(tmp_path / name, job := build(head=5), total, **options)
            if not total:
                assert frozen(job["model"].body) == frozen(base["model"].body) and not job["optimizer"].state
        found[name] = frozen(job)
    assert found["cut"] == found["whole"] and job["optimizer"].state[job["model"].head.bias]["step"] == 4


def test_init_only_takes_a_part_with_its_optimizer_state(tmp_path, base):
    job = build(words=9)
    before = part(job, "words")
    train(tmp_path / "new", job, 0, init_from=tmp_path, init_only=["model/body", "optimizer"])
    assert part(job, "body") == part(base, "body") and part(job, "words") == before


@pytest.mark.parametrize("has_origin", [True, False])
def test_a_skip_that_drops_the_runs_own_state_warns(tmp_path, base, has_origin):
    folder, options = (tmp_path / "new", {"init_from": tmp_path}) if has_origin else (tmp_path, {})
    assert not train(folder, build(), 3, skip=["optimizer"], **options)
    (warning,) = train(folder, build(), 4, skip=["optimizer"], **options)
    assert "own optimizer" in warning and "init_only" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"model/bodi": "model/trunk"}},
        {"rename": {"model/head": "model/bodi"}},
        {"grow": ["model/bodi"]},
        {"init_only": ["model/bodi"]},
    ],
    ids=str,
)
def test_a_path_that_matches_nothing_is_an_error_with_the_nearest(tmp_path, base, options):
    with pytest.raises(relume.MismatchError, match=r"'model/bodi' in .* matches nothing.* 'model/body'\?"):
        train(tmp_path / "new", build(), 3, init_from=tmp_path, **options)


def test_such_a_skip_only_warns(tmp_path, base):
    (warning,) = train(tmp_path, build(), 2, skip=["model/bodi"])
    assert "'model/body'?" in warning


@pytest.mark.parametrize(
    "options",
    [{"rename": ["a"]}, {"rename": {"a/*": "b"}}, {"grow": [1]}, {"init_only": ["model"]}, {"settings": "old"}],
    ids=str,
)
def test_a_wrong_option_is_named(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        train(tmp_path, build(), 1, **options)


@pytest.mark.parametrize(
    "shape, call",
    [
        ({"words": 6}, 'grow=["model/words"]'),
        ({"body": "trunk"}, 'rename={"model/body": "model/trunk"}'),
        ({"head": 1}, 'skip=["model/head"]'),
        ({"head": 0}, 'skip=["model/head"]'),
        (
            {"words": 6, "body": "trunk", "head": 1},
            'skip=["model/head"], rename={"model/body": "model/trunk"}, grow=["model/words"]',
        ),
    ],
)
def test_a_mismatch_prints_the_call_that_settles_it(tmp_path, base, shape, call):
    with pytest.raises(relume.MismatchError) as error:
        train(tmp_path, build(**shape), 3)
    assert f"resume({call})" in str(error.value)
    assert not train(tmp_path, build(**shape), 3, **eval(f"dict({call})"))


def test_the_page_on_changing_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "changing-a-run.md").read_text(), re.DOTALL)
    with heard() as texts:
        for block in blocks:
            exec(block, names)
    assert len(blocks) == 7 and not texts
