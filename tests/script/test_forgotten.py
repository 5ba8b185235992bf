"""What a script has forgotten is named in its first steps and at the first repeated one, and nothing else is."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relume
from tests.support.scripts import launch

TRAINING = """
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
samples = torch.utils.data.TensorDataset(torch.randn(64, 4))
def train(x):
    loss = model(x).square().mean()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    return loss
{before}
ckpt.track(model=model, optimizer=optimizer)
for step in ckpt.steps(14):
    check(step)
    x = torch.randn(2, 4)
    {inside}
    loss = train(x)
    ckpt.report(loss=loss)
result = model.weight.tolist()
"""
FORGOTTEN = {
    "scheduler": ("scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)", "scheduler.step()"),
    "rng": ("rng = np.random.default_rng(1)", "x = x * rng.random()"),
    "noise": ("noise = torch.Generator().manual_seed(1)", "x = torch.randn(2, 4, generator=noise)"),
    "scale": ("scale = 1.0", "scale *= 0.9; x = x * scale"),
    "norm": ("norm = torch.nn.BatchNorm1d(4, affine=False)", "x = norm(x) + norm.running_mean"),
    "mean": ("mean = torch.zeros(4)", "mean = 0.9 * mean + x[0]; x = x - mean"),
    "field": ("field = np.zeros(100)", "field[step] += 1; x = x * field.sum()"),
    "replay": ("replay = []", "replay.append(x); x = random.choice(replay)"),
    "counts": ("counts = {'seen': 0}", "counts['seen'] += 2; x = x / counts['seen']"),
    "batches": ("batches = iter(torch.randn(20, 2, 4).tolist())", "x = torch.tensor(next(batches))"),
    "clock.t": (
        "class Clock:\n    t = 0\n    def tick(self): self.t += 1; return self.t\nclock = Clock()",
        "x = x * clock.tick()",
    ),
    "solver.fields": (
        "class Solver: ...\nsolver = Solver(); solver.fields, solver.out = {'u': np.ones(2)}, open('rows', 'a')",
        "solver.fields['u'] += 1; x = x * solver.fields['u'][0]",
    ),
    "level": ("level = 1.0\ndef lower():\n    global level\n    level /= 2", "lower(); x = x * level"),
    "drift": (
        "drift = torch.zeros(4)\ndef timed(u): start = time.time(); return u + 1, time.time() - start",
        "drift, took = timed(drift); x = x * drift",
    ),
    "first": ("first = None", "\n    if step == 1: first = model.bias.sum().item()\n    x = x * (first or 1)"),
    "ids": ("ids = itertools.count(1)", "x = x / next(ids)"),
    "price": ("price = np.ones(4)", "price = np.exp(np.log(price) + 0.1); x = x * price.sum()"),
    "u": ("u = np.ones(4)\ndef advance(*fields): return fields[0] + 1", "u = advance(u); x = x * u.sum()"),
    "best": ("best = 9.0", "best = min(best, float(x.sum())); x = x + best"),
}
HARMLESS = {
    "timers": (
        "start = last = time.time(); spent = 0.0; took = []",
        "now = time.time(); spent += now - last; took.append(now - last); last = now; ckpt.report(spent=spent)",
    ),
    "a timer of its own": (
        "class Watch:\n    def lap(self): self.total += time.monotonic() - self.at; self.at = time.monotonic()\n"
        "watch = Watch(); watch.total = watch.at = 0",
        "watch.lap()",
    ),
    "bars and loggers": (
        "import csv, logging, tqdm\nbar = tqdm.tqdm(total=14); file = open('log.csv', 'a'); rows = csv.writer(file)",
        "bar.update(); rows.writerow([step]); logging.getLogger('job').info('%d', step)",
    ),
    "a logger of its own": (
        "class Log:\n    def add(self, row): self.count += 1; print(row, file=self.file)\n"
        "out = Log(); out.count, out.file = 0, open('log.txt', 'a')",
        "out.add(step)",
    ),
    "scratch memory": (
        "a, b, c = np.empty(4), np.empty((4, 4)), torch.empty(2, 4); row = {}\ndef fill(out, value): out[1:-1] = value",
        "np.multiply(np.ones(4), step, out=a); fill(b, step); c.normal_(); row['x'] = a.sum(); x = x * row['x'] + c",
    ),
    "a generator that each step seeds": ("rng = random.Random()", "rng.seed(step); x = x * rng.random()"),
    "the global generators": (
        "from random import gauss\nnoise = torch.default_generator",
        "x = torch.randn(2, 4, generator=noise) * gauss(0, 1)",
    ),
    "parts of the state": ("weight, groups = model.weight, optimizer.param_groups", "groups[0]['lr'] = 1 / step"),
    "a tracked loader's iterator": (
        "loader = relume.torch.DataLoader(samples, 2, True); ckpt.track(data=loader); batches = loader.cycle()",
        "x = next(batches)[0]",
    ),
    "an evaluation": (
        "held_out = torch.utils.data.DataLoader(samples, 32); score = None",
        "score = sum(model(each).sum().item() for each, in held_out) ; print(score)",
    ),
    "a stream with no position": (
        "def stream():\n    while True:\n        noise = torch.randn(2, 4)\n        yield noise\nbatches = stream()",
        "x = next(batches)",
    ),
    "a score that is used where it is made": (
        "score = 0",
        "\n    if step % 5 == 0: score = model.bias.sum()\n    if step % 5 == 0: ckpt.report(score=score)",
    ),
    "a cache": ("mask = None", "mask = torch.ones(4) if mask is None else mask; x = x * mask"),
    "what is ignored": ("seen = 0; ckpt.ignore('seen')", "seen += 1; ckpt.report(seen=seen)"),
}


def script(before, inside):
    return TRAINING.format(before=before, inside=inside)


def names_in(warning):
    return re.findall(r"`(.*?)`", warning.partition("\n")[0])


@pytest.mark.parametrize("name", FORGOTTEN)
def test_what_is_forgotten_is_named_before_the_crash_and_at_the_first_repeated_step(tmp_path, name):
    first = launch(tmp_path, script(*FORGOTTEN[name]), kill_at=12)
    assert [names_in(each) for each in first.warnings] == [[name]]
    second = launch(tmp_path, script(*FORGOTTEN[name]))
    (event,) = second.named("diverged")
    assert (event["step"], event["rank"], names_in(event["cause"])) == (9, 0, [name])
    assert not second.named("verified")
    assert any("diverged in step 9" in each for each in second.warnings)


@pytest.mark.parametrize("name", FORGOTTEN)
def test_track_all_takes_it(tmp_path, name):
    text = script(*FORGOTTEN[name]).replace("track(model=model, optimizer=optimizer)", "track_all()")
    launches = [launch(tmp_path / "whole", text), launch(tmp_path, text, kill_at=12), launch(tmp_path, text)]
    assert launches[2].result == launches[0].result
    assert [each.warnings for each in launches] == [[], [], []]
    assert [(each["first_step"], each["step"]) for each in launches[2].named("verified")] == [(9, 11)]


@pytest.mark.parametrize("call", ["track(model=model, optimizer=optimizer)", "track_all()"])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_harmless_brings_no_warning(tmp_path, name, call):
    text = script(*HARMLESS[name]).replace("track(model=model, optimizer=optimizer)", call)
    first, second = launch(tmp_path, text, kill_at=12), launch(tmp_path, text)
    assert first.warnings + second.warnings == []
    assert second.named("verified")


def test_a_log_that_no_step_depends_on_is_named_and_is_no_divergence(tmp_path):
    text = script("sums, count = [], 0", "sums.append(x.sum()); count += 1")
    first, second = launch(tmp_path, text, kill_at=12), launch(tmp_path, text)
    assert [sorted(names_in(each)) for each in first.warnings + second.warnings] == [["count", "sums"]] * 2
    assert second.named("verified")


SEMICOLONS = """
ckpt.track(totals=(totals := {"sum": 0}))
a = 0; n = ckpt.resume(); twice = 2 * n
while n < 12:
    check(n + 1)
    a = 0; b = 0
    for part in range(3): a += part + n; b += a
    totals["sum"] += b + twice; twice += 2; n += 1; ckpt.step(n)
result = totals
"""


def test_statements_that_share_a_line_bring_no_warning(tmp_path):
    whole, first = launch(tmp_path / "whole", SEMICOLONS), launch(tmp_path, SEMICOLONS, kill_at=11)
    second = launch(tmp_path, SEMICOLONS)
    assert whole.warnings + first.warnings + second.warnings == []
    assert second.result == whole.result and second.named("verified")


EPOCHS = """
def run_epoch(data, step):
    for x, in data:
        model(x).sum().backward(), optimizer.step(), optimizer.zero_grad()
        step += 1
        totals["steps"] = count = step
        ckpt.step(step)
    return step
model, totals = torch.nn.Linear(4, 4), {{"steps": 0, "tokens": 0}}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
loader = {package}.DataLoader(torch.utils.data.TensorDataset(torch.randn(64, 4)), 4)
ckpt.track(model=model, optimizer=optimizer, totals=totals, {more})
step = ckpt.resume()
tokens = totals["tokens"]
for epoch in range(2):
    step = run_epoch(loader, step)
    tokens += 64
    totals["tokens"] = tokens
    scheduler.step()
"""


@pytest.mark.parametrize(
    ("package", "more", "expected"),
    [
        ("relume.torch", "data=loader, scheduler=scheduler", []),
        ("relume.torch", "data=loader", [["scheduler"]]),
        ("torch.utils.data", "scheduler=scheduler", [["loader"]]),
    ],
)
def test_what_moves_only_with_the_epoch_is_named_in_the_first_steps(tmp_path, package, more, expected):
    warnings = launch(tmp_path, EPOCHS.format(package=package, more=more)).warnings
    assert [names_in(each) for each in warnings] == expected


def test_the_line_to_add_ends_the_warning(tmp_path):
    before, inside = zip(*(FORGOTTEN[name] for name in ("scheduler", "rng", "counts", "clock.t")), strict=True)
    (warning,) = launch(tmp_path, script("\n".join(before), "; ".join(inside))).warnings
    for number, pattern in enumerate((r"ckpt\.track\(.*\)", r"ckpt\.ignore\(.*\)")):
        mended = script("\n".join([*before, re.search(pattern, warning)[0]]), "; ".join(inside))
        assert launch(tmp_path / str(number), mended).warnings == []


def test_a_job_stays_out_of_what_another_thread_is_training(tmp_path, recwarn):
    """torch crashes if one thread reads a gradient while another frees it."""
    readers = set()

    class Model:
        def __init__(self):
            self.weights = np.zeros(4)

        def __getattribute__(self, name):
            readers.add((id(self), threading.get_ident()))
            return super().__getattribute__(name)

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights = state["weights"]

    in_step = threading.Barrier(2, timeout=60)

    def train(name):
        model = Model()
        with relume.Checkpointer(tmp_path / name) as ckpt:
            ckpt.track(model=model)
            for _ in ckpt.steps(4):
                model.weights += 1
                in_step.wait()
        return id(model), threading.get_ident()

    with ThreadPoolExecutor(2) as pool:
        owners = set(pool.map(train, "ab"))
    assert readers == owners and not recwarn
