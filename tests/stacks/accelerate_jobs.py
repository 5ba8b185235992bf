"""Scripts under Accelerate, written as their users would write them."""

import atexit
import contextlib
import itertools
import math
import os
import signal

import accelerate
import torch
from torch import nn
from torch.utils import data
from tqdm import tqdm

import relume
import relume.accelerate
from tests.frameworks.jobs import Fate, SizedStream, digest, error_of, noise, ranks
from tests.stacks import deepspeed_jobs, trainer_jobs
from tests.support.alone import heard


class Samples(data.Dataset):
    """Each has its number, and a random augmentation."""

    def __init__(self, length, is_random=True):
        self.length, self.is_random = length, is_random

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, 1, index % 3, noise() if self.is_random else 0.5])


class Buckets:
    def __init__(self, length):
        self.length, self.batch_size, self.drop_last = length, 2, False

    def __len__(self):
        return -(-self.length // 2)

    def __iter__(self):
        return (each.tolist() for each in torch.randperm(self.length).split(2))


class Average:
    def __init__(self):
        self.value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def accelerator_of(way=None, accumulation=1, **config):
    os.environ["ACCELERATE_USE_CPU"] = "1"
    options = {"dataloader_config": accelerate.DataLoaderConfiguration(**config)}
    if way == "zero":
        deepspeed_jobs.join()
        accelerate.PartialState(cpu=True)._cpu = False  # or it would see no other rank
        options["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(
            {
                "zero_optimization": deepspeed_jobs.zero(2),
                "train_micro_batch_size_per_gpu": 2,
                "gradient_accumulation_steps": accumulation,
            }
        )
        del os.environ["ACCELERATE_USE_CPU"]  # with which it would fall back to DDP
    elif way == "fsdp1":
        accelerate.PartialState(cpu=True).device = torch.device("cpu")  # FSDP1 takes cpu:0 for another
        trainer_jobs.with_fsdp(1, use_orig_params=True)
    elif way == "fsdp2":
        trainer_jobs.with_fsdp()
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=accumulation, **options)
    accelerate.utils.set_seed(1, device_specific=way is None)
    return accelerator


def loader_of(kind, length, is_random=True, **options):
    samples = Samples(length, is_random)
    if kind == "stream":
        return data.DataLoader(SizedStream(samples), 2, **options)
    if kind == "buckets":
        return data.DataLoader(samples, batch_sampler=Buckets(length), **options)
    if kind == "lists":
        lists = data.BatchSampler(data.RandomSampler(samples), 2, False)
        return data.DataLoader(torch.ones(length, 4), None, sampler=lists)
    return (relume.torch if kind == "ours" else data).DataLoader(samples, 2, shuffle=kind != "plain", **options)


class Network(nn.Sequential):
    _no_split_modules = ("Linear",)

    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 2))


def script(kill=None, options=None, start="epoch", kind="shuffled", saves="batches", workers=0, **config):
    """Three epochs of 5 batches. Its index, and all that follows an epoch, have their part in the result."""
    accelerator, fate = accelerator_of(accumulation=2, **config), Fate(kill)
    model, average, seen = Network(), Average(), {"samples": [], "scores": []}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    loader = loader_of(kind, 9 if config.get("split_batches") else 10 * ranks() - 1, num_workers=workers)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(
        model, optimizer, scheduler, loader, loader_of("plain", 7)
    )
    accelerator.register_for_checkpointing(average)
    options = {"every": 1} | (options or {}) | {"on_event": fate.on_event}
    with heard() as texts, relume.accelerate.attach(accelerator, "run", track={"seen": seen}, **options) as ckpt:
        step = ckpt.resume()
        if kind != "ours":
            next(iter(loader))
        first = {"epoch": loader.epoch, "zero": 0, "worked out": step // len(loader)}[start]
        for epoch in range(first, 3):
            if kind != "ours":
                noise()
            for index, batch in enumerate(tqdm(loader, disable=workers > 0)):
                fate.during(step + 1)
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean() * (1 + epoch + index * (kind != "ours")))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                average.value += accelerator.sync_gradients * noise()
                seen["samples"] += batch[:, 0].tolist()
                step += 1
                if saves == "batches":
                    ckpt.step(step)
            with torch.no_grad():
                scores = [accelerator.gather_for_metrics(model(batch) + batch[:, 2:]) for batch in held_out]
            seen["scores"].append([len(torch.cat(scores)), torch.cat(scores).sum().item()])
            if saves == "epochs":
                ckpt.save(step, metrics={"average": average.value})
    is_engine = config.get("way") == "zero"
    weights = deepspeed_jobs.contents(model) if is_engine else digest(model.state_dict(), optimizer.state_dict())
    return {"weights": weights, "average": average.value, "step": step, "warnings": texts, **seen}


def cycling(kill=None, options=None):
    """It takes its batches one by one, from a generator of its own and from an iterator that it keeps."""

    def cycle(loader):
        for _ in itertools.count():
            yield from loader

    accelerator, fate, model = accelerator_of(), Fate(kill), Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loaders = loader_of("shuffled", 7), loader_of("shuffled", 40), loader_of("shuffled", 30)
    model, optimizer, first, second, third = accelerator.prepare(model, optimizer, *loaders)
    options = {"every": 2} | (options or {})
    with heard() as texts, relume.accelerate.attach(accelerator, "run", **options, on_event=fate.on_event) as ckpt:
        batches, others = cycle(first), iter(second)
        for step in ckpt.steps(10):
            fate.during(step)
            inputs = torch.cat([torch.randn(1, 4), next(batches), next(others), next(iter(third))])
            accelerator.backward(model(inputs).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return {"weights": digest(model.state_dict()), "warnings": texts}


def shortened(kill=None, options=None, form="break"):
    """Its epochs have 3 batches, fewer than its first loader, and it ends after step 7."""
    accelerator, fate, model = accelerator_of(), Fate(kill), Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loaders = loader_of("shuffled", 12), loader_of("shuffled", 6)
    model, optimizer, first, second = accelerator.prepare(model, optimizer, *loaders)
    forms = {
        "break": lambda: zip(first),
        "islice": lambda: itertools.islice(zip(first), 3),
        "range": lambda: zip(first, range(3), strict=False),
        "two loaders": lambda: zip(first, second, strict=False),
    }
    is_cut = form == "break"
    with heard() as texts, relume.accelerate.attach(accelerator, "run", on_event=fate.on_event) as ckpt:
        step = ckpt.resume()
        for _ in range(first.epoch, 9):
            for index, parts in enumerate(forms[form]()):
                ckpt.wait()  # for the last step's second save
                fate.during(step + 1)
                accelerator.backward(model(sum(parts)).square().mean() * (1 + index))
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                ckpt.step(step)
                ckpt.save(step)
                if step >= 7 or (is_cut and index == 2):
                    break
            if step >= 7:
                ckpt.save(step)
                break
    return {"weights": digest(model.state_dict()), "step": step, "warnings": texts}


def busy(kill=None, options=None, cut=9, limit=9, leaves=False, trouble=None, saves=False):
    """Its body goes on after the step: it draws, moves its schedule, and ends its epoch at each multiple of `cut`.

    It ends at step `limit`, or if it `leaves`, at such a multiple. `trouble` is a step, and what befalls it.
    """
    accelerator, fate, model = accelerator_of(), Fate(kill), Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler, stats = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {"score": 0.0, "checks": 0}
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of("shuffled", 10 * ranks()))
    options = {"every": 2, "track": {"scheduler": scheduler, "stats": stats}} | (options or {})

    def meets(kind):
        return [step, kind] == trouble

    with heard() as texts, relume.accelerate.attach(accelerator, "run", **options, on_event=fate.on_event) as ckpt:
        step = ckpt.resume()
        with contextlib.suppress(KeyError):
            for _ in range(loader.epoch, 9):
                for batch in tqdm(loader, disable=True):
                    fate.during(step + 1)
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                    step += 1
                    if meets("signal") or meets("signal and kill"):
                        os.kill(os.getpid(), signal.SIGTERM)
                    ckpt.report(rest=-step)
                    ckpt.step(step)
                    if saves:
                        ckpt.save(step, wait=True)
                    stats["score"] += noise()
                    if meets("error"):
                        raise KeyError(step)
                    if meets("signal and kill"):
                        os.kill(os.getpid(), signal.SIGKILL)
                    scheduler.step()
                    stats["checks"] += 1
                    if step >= limit or step % cut == 0:
                        break
                noise()
                if step >= limit or (leaves and step % cut == 0):
                    break
    return {"weights": digest(model.state_dict(), stats), "step": step, "warnings": texts}


def with_one_bar(limit, form):
    """Only rank 0 has a progress bar, whose variable keeps the loop's iterator alive after a `break`."""
    accelerator, model = accelerator_of(), Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of("shuffled", 20))
    forms = {"around": lambda: tqdm(enumerate(loader)), "inside": lambda: enumerate(tqdm(loader))}
    with heard() as texts, relume.accelerate.attach(accelerator, "run", every=1, timeout=20) as ckpt:
        step = ckpt.resume()
        for _ in range(loader.epoch, 9):
            bar = forms[form]() if accelerator.is_main_process else None
            for index, batch in enumerate(loader) if bar is None else bar:
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                ckpt.step(step)
                if index >= 1:
                    break
            accelerator.wait_for_everyone()
            if step >= limit:
                break
    return {"weights": digest(model.state_dict()), "step": step, "warnings": texts}


def stopping(patience):
    """It stops early, on a count that it tracks."""
    accelerator, model, stats = accelerator_of(), Network(), {"bad": 0}
    model, loader = accelerator.prepare(model, loader_of("shuffled", 20))
    with heard() as texts, relume.accelerate.attach(accelerator, "run", every=3, track={"stats": stats}) as ckpt:
        step = ckpt.resume()
        for batch in loader:
            accelerator.backward(model(batch).sum())
            step += 1
            ckpt.step(step)
            stats["bad"] += 1
            if stats["bad"] >= patience:
                break
    return [step, texts]


def averaging(epochs=9, limit=99, form="for"):
    """Each epoch has two batches, and then moves an average and a schedule. It ends at step `limit`."""
    accelerator, model, done = accelerator_of(), Network(), False
    average = Network().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of("shuffled", 10))
    track = {"average": average, "scheduler": scheduler}

    def train(batch):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    def end_epoch():
        scheduler.step()
        for mean, each in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(each.detach() + noise(), 0.5)

    with heard() as texts, relume.accelerate.attach(accelerator, "run", every=2, track=track) as ckpt:
        step = ckpt.resume()
        for _ in range(loader.epoch, epochs) if form == "for" else ():
            for index, batch in enumerate(loader):
                train(batch)
                step += 1
                ckpt.step(step)
                if index >= 1:
                    break
            end_epoch()
            if step >= limit:
                break
        while form == "flag" and not done:
            for batch in loader:
                train(batch)
                step += 1
                ckpt.step(step)
                if step >= limit:
                    done = True
                    break
        while form == "while" and step < limit:
            for batch in loader:
                train(batch)
                step += 1
                ckpt.step(step)
                if step >= limit:
                    break
            end_epoch()
    return {"weights": digest(model.state_dict(), average.state_dict()), "step": step, "warnings": texts}


def shapes():
    """For each set-up: what Accelerate's loader gives by itself, and what it gives once attached."""

    def look(loader):
        found = [len(loader)]
        for batch in loader:
            gathered = accelerator.gather_for_metrics(batch[:, 0]).tolist() if accelerator.even_batches else []
            found.append([len(batch), loader.end_of_dataloader, gathered if kind == "plain" else len(gathered)])
        return found

    accelerator, found = accelerator_of(), {}
    settings = [{}, {"split_batches": True}, {"dispatch_batches": True}, {"dispatch_batches": False}]
    settings += [{"even_batches": False}, {"use_seedable_sampler": True, "use_stateful_dataloader": True}]
    kinds = [("plain", {}), ("shuffled", {"drop_last": True}), ("buckets", {}), ("stream", {}), ("lists", {})]
    for at, (config, (kind, more)) in enumerate(itertools.product(settings, kinds)):
        if kind == "lists" and (config.get("split_batches") or config.get("dispatch_batches")):  # Accelerate fails
            continue
        accelerator.free_memory()
        accelerator.dataloader_config = accelerate.DataLoaderConfiguration(**config)
        loaders = [accelerator.prepare(loader_of(kind, length, False, **more)) for length in (5, 11)]
        before = [look(each) for each in loaders]
        with relume.accelerate.attach(accelerator, f"run{at}"):
            found[f"{kind} {config}"] = [before, [look(each) for each in loaders]]
        assert not any(hasattr(each, "epoch") for each in loaders)
    return found


def one_epoch(stop, **config):
    """The samples that it is given, from where the last job has stopped."""
    accelerator, model, seen = accelerator_of(**config), Network(), []
    model, loader = accelerator.prepare(model, loader_of("shuffled", 24))
    with relume.accelerate.attach(accelerator, "run") as ckpt:
        step = ckpt.resume()
        for _ in range(loader.epoch, 1):
            for batch in loader:
                seen, step = seen + batch[:, 0].tolist(), step + 1
                if step == stop:
                    ckpt.save(step)
                    break
    return seen


def unclosed(destroys):
    """Its only save is due on its last batch."""
    accelerator = accelerator_of()
    model, loader = accelerator.prepare(Network(), loader_of("plain", 8))
    ckpt = relume.accelerate.attach(accelerator, "run", every=2)
    for step, batch in enumerate(loader, ckpt.resume() + 1):
        accelerator.backward(model(batch).sum())
        ckpt.step(step)
    if destroys:
        torch.distributed.destroy_process_group()
    atexit._run_exitfuncs()
    os._exit(0)


def schedules():
    """The rates after an epoch, for each way to size a schedule by Relume's loader."""
    accelerator = accelerator_of()
    copies, loader = accelerator.num_processes, loader_of("ours", 8)
    optimizers = [torch.optim.SGD(Network().parameters(), 1.0) for _ in range(3)]
    steps = len(loader) * 2
    samples = steps * 2 * accelerator.num_processes  # for a log
    scaled = len(loader) * 2 * copies
    plain = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizers[0], 1, 0, steps))
    counted = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizers[1], 1, 0, scaled))
    fixed = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizers[2], 1, 0, 8))
    for _ in loader:
        for each in (*optimizers, plain, counted, fixed):
            each.step()
    return [samples, [each.param_groups[0]["lr"] for each in optimizers]]


def stretched(stop):
    """The rates of schedules that are sized by the number of ranks, as in diffusers, and of one that is not."""
    accelerator, kinds, rates = accelerator_of(), torch.optim.lr_scheduler, []
    total = 8 * accelerator.num_processes
    optimizers = [torch.optim.SGD(Network().parameters(), 1.0) for _ in range(4)]
    schedulers = accelerator.prepare(
        kinds.LambdaLR(optimizers[0], lambda done: 1 - done / total),
        kinds.LambdaLR(optimizers[1], lambda done: min(1, 2 - 2 * done / total)),
        kinds.LinearLR(optimizers[2], 1, 0, total),
        kinds.LambdaLR(optimizers[3], lambda done: 1 - done / 16),
    )
    with relume.accelerate.attach(accelerator, "run", track={"optimizers": optimizers}) as ckpt:
        ckpt.resume(settings=["scheduler_2"])
        for _ in ckpt.steps(stop):
            for each in (*optimizers, *schedulers):
                each.step()
            rates = [each.param_groups[0]["lr"] for each in optimizers]
    return rates


def by_hand(kill=None, options=None):
    """With a plain Checkpointer and Relume's loader. Returns its rates too, from a schedule sized by that loader."""
    accelerator, fate, model, stats = accelerator_of(accumulation=2), Fate(kill), Network(), {"rates": []}
    optimizer = torch.optim.AdamW(model.parameters(), 1.0)
    loader = loader_of("ours", 10 * ranks())
    total = math.ceil(len(loader) / 2) * 2
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0, 1 - done / total))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    batches, options = accelerator.prepare(loader), options or {}
    with heard() as texts, relume.Checkpointer("run", **options, on_event=fate.on_event) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, scheduler=scheduler, data=loader, stats=stats)
        step = ckpt.resume()
        for _ in range(loader.epoch, 2):
            for batch in batches:
                fate.during(step + 1)
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    stats["rates"] += scheduler.get_last_lr() * accelerator.sync_gradients
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                step += 1
                ckpt.step(step)
    return {"weights": digest(model.state_dict()), "warnings": texts, **stats}


def imported(is_old):
    """The old job saves with `save_state`, inside its second epoch."""
    accelerator, model = accelerator_of(), Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of("plain", 8, False))
    ckpt = None if is_old else relume.accelerate.attach(accelerator, "run", resume={"init_from": "imported"})
    step = 0 if is_old else ckpt.resume()
    for _ in range(step // len(loader), 2):
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if is_old and step == 6:
                accelerator.save_state("old")
    return [step, digest(model.state_dict())]


def misuses():
    accelerator, model = accelerator_of(), Network()
    attach = relume.accelerate.attach
    found = {
        "no accelerator": error_of(lambda: attach(model, "a")),
        "option": error_of(lambda: attach(accelerator, "a", evry=2)),
    }
    with heard() as texts, attach(accelerator, "run") as ckpt:
        model, loader = accelerator.prepare(model, loader_of("plain", 8))
        ckpt.resume()
        for batch in accelerator.skip_first_batches(loader, 3):
            accelerator.backward(model(batch).sum())
        accelerator.prepare(torch.optim.SGD(model.parameters()))
        ckpt.save(1)
    found["name"] = error_of(lambda: attach(accelerator, "a", track={"model": Network()}))
    return found | {
        "warnings": texts,
        "saved": sorted(relume.open("run")),
        "is_patched": "backward" in vars(accelerator),
    }
