"""Settings and flags that a script changes between two starts."""

import argparse
import math
import random
import time
import uuid

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import relume
from tests.support.alone import heard, run, save
from tests.support.training import frozen

SCHEDULES = {
    "none": None,
    "cosine": schedules.CosineAnnealingLR,
    "one cycle": lambda optimizer, length: schedules.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "milestones": lambda optimizer, length: schedules.MultiStepLR(optimizer, [2, length // 3]),
    "restarts": lambda optimizer, length: schedules.CosineAnnealingWarmRestarts(optimizer, length // 4, 2),
    "function": lambda optimizer, length: schedules.LambdaLR(optimizer, lambda step: math.cos(step / length)),
    "warm-up": lambda optimizer, length: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, total_iters=2), schedules.CosineAnnealingLR(optimizer, length)], [2]
    ),
}


class Script:
    def __init__(self, schedule=None, lr=0.1, decay=0.01, length=12):
        torch.manual_seed(0)
        self.model, self.rates = nn.Linear(2, 2), []
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, weight_decay=decay)
        self.group = self.optimizer.param_groups[0]
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        self.objects |= {"scheduler": schedule(self.optimizer, length)} if schedule else {}

    def step(self, step):
        self.rates.append((float(self.group["lr"]), self.group["betas"]))
        self.model(torch.randn(2)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if scheduler := self.objects.get("scheduler"):
            scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))

    def run(self, folder, total, **options):
        return run(folder, self.objects, total, self.step, **options)


@pytest.mark.parametrize("settings", ["saved", "new"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_unchanged_script_is_exact_and_hears_nothing(tmp_path, name, settings):
    (whole := Script(SCHEDULES[name])).run(tmp_path / "whole", 10)
    for total in (3, 6, 10):
        assert not (cut := Script(SCHEDULES[name])).run(tmp_path / "cut", total, settings=settings)
    assert frozen(cut.objects) == frozen(whole.objects)


@pytest.mark.parametrize("change", [{"lr": 0.03}, {"length": 24}, {"lr": 0.03, "length": 24}], ids=str)
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.slow
def test_new_settings_go_on_at_the_rate_that_they_would_have_had(tmp_path, name, change):
    (whole := Script(SCHEDULES[name], **change)).run(tmp_path / "whole", 10)
    Script(SCHEDULES[name]).run(tmp_path / "cut", 5)
    rates = []
    for total, settings in ((7, "new"), (9, "new"), (10, "saved")):
        assert not (cut := Script(SCHEDULES[name], **change)).run(tmp_path / "cut", total, settings=settings)
        rates += cut.rates
    assert rates == whole.rates[5:] and cut.optimizer.state[cut.model.bias]["step"] == 10


def test_one_warning_names_each_setting_until_the_new_ones_are_taken(tmp_path):
    Script(SCHEDULES["cosine"]).run(tmp_path, 2)
    for total in (3, 4):
        (warning,) = (script := Script(SCHEDULES["cosine"], 0.001, 0.5, 24)).run(tmp_path, total)
        for words in (
            "/lr stays 0.1, not 0.001",
            "weight_decay stays 0.01, not 0.5",
            "T_max stays 12, not 24",
            '"new"',
        ):
            assert words in warning
        assert warning.count("stays") == 3 and script.group["weight_decay"] == 0.01
    assert not (script := Script(SCHEDULES["cosine"], 0.001, 0.5, 24)).run(tmp_path, 5, settings="new")
    assert (script.group["weight_decay"], script.group["initial_lr"]) == (0.5, 0.001)


def test_what_a_plateau_has_taken_off_stays_off(tmp_path):
    def plateau(optimizer, length):
        return schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=length)

    Script(plateau, 1.0, length=0).run(tmp_path, 3)
    assert not (script := Script(plateau, 0.5, length=9)).run(tmp_path, 4, settings="new")
    assert (script.rates[0][0], script.objects["scheduler"].patience) == (0.125, 9)


class Stopper:
    def __init__(self, patience):
        self.patience, self.waited = patience, 0
        self.began, self.name, self.seed, self.noise = (
            time.time(),
            uuid.uuid4().hex,
            random.randrange(99),
            random.random(),
        )

    def step(self, step):
        self.waited += 1


class StatefulStopper(Stopper):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("kind", [Stopper, StatefulStopper])
def test_a_list_of_paths_takes_a_patience_and_keeps_clocks_and_random_numbers(tmp_path, kind):
    run(tmp_path, {"stop": (first := kind(3))}, 2, first.step)
    assert not run(tmp_path, {"stop": kind(3)}, 2, settings=[])
    (warning,) = run(tmp_path, {"stop": (other := kind(5))}, 2)
    assert "stop/patience stays 3, not 5" in warning and "stop/name" in warning and other.name not in warning
    assert not run(tmp_path, {"stop": (last := kind(5))}, 2, settings=["stop/patience"])
    assert vars(last) == vars(first) | {"patience": 5}


def test_objects_that_were_tracked_only_to_be_saved_leave_no_false_record(tmp_path):
    script = Script(lambda optimizer, length: schedules.ReduceLROnPlateau(optimizer, patience=0))
    for step in range(3):
        script.step(step)
    save(tmp_path, **script.objects)
    assert not Script(lambda optimizer, length: schedules.ReduceLROnPlateau(optimizer, patience=0)).run(tmp_path, 1)


def test_a_first_start_asks_no_object_for_its_state(tmp_path):
    stopper = StatefulStopper(1)
    stopper.state_dict = pytest.fail
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(stop=stopper)
        assert ckpt.resume() == 0


def test_a_function_that_sees_the_clock_is_not_a_changed_schedule(tmp_path):
    def script():
        arguments = argparse.Namespace(warm=2, began=time.time())
        return Script(
            lambda optimizer, _: schedules.LambdaLR(
                optimizer, lambda step: min(1, step / arguments.warm + 0 * arguments.began)
            )
        )

    first = script()
    run(tmp_path, first.objects, 4, lambda step: first.step(step) or first.group.update(lr=0.007))
    assert not (last := script()).run(tmp_path, 4, settings="new") and last.group["lr"] == 0.007


@pytest.mark.parametrize(
    "before, after, skip, rate",
    [
        ("cosine", "none", ["scheduler"], 0.001),
        ("none", "cosine", ["scheduler"], 0.001),
        ("milestones", "cosine", [], 0.0005),
    ],
)
def test_a_scheduler_comes_goes_or_is_swapped(tmp_path, before, after, skip, rate):
    Script(SCHEDULES[before]).run(tmp_path, 6)
    assert "stays" in Script(SCHEDULES[after], 0.001).run(tmp_path, 6, skip=skip)[0]
    assert not (script := Script(SCHEDULES[after], 0.001)).run(tmp_path, 7, skip=skip, settings="new")
    assert script.rates[0][0] == pytest.approx(rate)
    assert not Script(SCHEDULES[after], 0.001).run(tmp_path, 8)


def test_schedulers_that_take_turns_and_a_group_that_was_added(tmp_path):
    def job(folder, length, total, **options):
        script = Script(lambda optimizer, _: schedules.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3)))
        cosine, rest = schedules.CosineAnnealingLR(script.optimizer, length), nn.Linear(1, 1)

        def step(step):
            script.optimizer.step()
            (script.objects["scheduler"] if step < 3 else cosine).step()
            if step == 4:
                script.optimizer.add_param_group({"params": rest.parameters(), "lr": script.group["lr"] / 2})

        assert not run(folder, script.objects | {"cosine": cosine, "rest": rest}, total, step, **options)
        return [each["lr"] for each in script.optimizer.param_groups]

    job(tmp_path / "cut", 10, 8)
    assert job(tmp_path / "cut", 50, 8, settings="new") == pytest.approx(job(tmp_path / "whole", 50, 8))


def test_a_second_checkpointer_takes_no_progress_for_the_scripts(tmp_path):
    def progress(step):
        model[0].requires_grad_(True).train()
        stopper.patience = 1

    model, stopper = layers(0), Stopper(3)
    for total in (1, 2):
        assert not run(tmp_path, {"model": model, "stop": stopper}, total, progress)
    assert not run(tmp_path, {"model": (model := layers(0)), "stop": (stopper := Stopper(3))}, 2, settings="new")
    assert flags(model) == ([True] * 3,) * 2 and stopper.patience == 1


def test_flags_and_settings_follow_a_rename(tmp_path):
    def job(name, rate):
        model = nn.ModuleDict({name: layers(0)})
        return {"model": model, name: torch.optim.SGD(model.parameters(), rate)}

    run(tmp_path, first := job("old", 0.1), 1, lambda step: first["model"].requires_grad_(True).train())
    run(tmp_path, last := job("new", 0.2), 1, rename={"model/old": "model/new", "old": "new"}, settings="new")
    assert flags(last["model"]["new"]) == ([True] * 3,) * 2 and last["new"].param_groups[0]["lr"] == 0.2


def flags(model):
    return [each.weight.requires_grad for each in model], [each.training for each in model]


def layers(*frozen):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))
    for at in frozen:
        model[at].requires_grad_(False).eval()
    return model


def test_a_flag_that_the_script_has_changed_wins_and_other_loads_leave_flags_alone(tmp_path):
    model = layers(0, 1)
    run(tmp_path / "a", {"model": model}, 1, lambda step: model[0].requires_grad_(True).train())
    run(tmp_path / "a", {"model": (model := layers(0, 2))}, 1)
    assert flags(model) == ([True, True, False],) * 2
    relume.open(tmp_path / "a").load_into(model=(loaded := layers(0, 1)))
    run(tmp_path / "b", {"model": (continued := layers(0, 1))}, 1, init_from=tmp_path / "a")
    assert flags(loaded) == flags(continued) == ([False, False, True],) * 2


def grouped(count):
    model = layers()
    return {"model": model, "optimizer": torch.optim.SGD([{"params": each.parameters()} for each in model[:count]])}


def add_group(job):
    job["optimizer"].add_param_group({"params": job["model"][1].parameters(), "lr": 0.5})


def test_a_group_is_not_doubled_by_a_script_that_adds_it_first_and_a_rollback_takes_it_away(tmp_path):
    job = grouped(1)
    with heard() as texts, relume.Checkpointer(tmp_path, every=1) as ckpt:
        ckpt.track(**job)
        for step in ckpt.steps(2):
            if step == 2:
                add_group(job)
        ckpt.resume(step=1)
    assert len(job["optimizer"].param_groups) == 1 and not texts
    add_group(job := grouped(1))
    assert not run(tmp_path, job, 2)
    assert [each["lr"] for each in job["optimizer"].param_groups] == [0.001, 0.5]


def test_a_group_that_the_script_has_dropped_does_not_come_back(tmp_path):
    run(tmp_path, grouped(2), 1)
    with pytest.raises(relume.MismatchError, match=r"optimizer/model/1\.weight is in the checkpoint"):
        run(tmp_path, grouped(1), 1)
