"""Each script has a planted omission, which the drill must name."""

import pytest

from tests.drill.drilling import drill, invoke, named, script

pytestmark = pytest.mark.slow

LOOP = """
x = np.ones(4)
{setup}
ckpt = relume.Checkpointer("run", every="10min")
ckpt.track(x=x, {tracked})
loss = None
for step in ckpt.steps(100):
    {body}
    loss = float(x.sum())
"""

BALANCER = """
class Balancer:
    def __init__(self):
        self.bias, self.calls = np.zeros(4), 0
    def update(self):
        self.calls += 1
        self.bias += 1 / self.calls
        return self.bias
    def state_dict(self):
        return {"bias": self.bias}
    def load_state_dict(self, state):
        self.bias, self.calls = state["bias"], 0
balancer = Balancer()
"""

FORGETFUL = """
class Clock:
    ticks = 0
    def state_dict(self):
        return {"ticks": self.ticks}
    def load_state_dict(self, state):
        pass
clock = Clock()
"""

BATCHES = """
def forever(data):
    while True:
        for index in range(len(data)):
            yield data[index]
batches = forever(np.arange(400.0).reshape(100, 4))
"""

FIELDS = """
import types
both = types.SimpleNamespace(u=x, w=np.zeros(4))
"""

PLANTED = {
    "generator": ("rng = np.random.default_rng(0)", "", "noise = rng.normal(size=4); x += noise", "rng", "x"),
    "attribute": (BALANCER, "balancer=balancer", "x += balancer.update()", "balancer.calls", "balancer/bias"),
    "value": ("rate = 1.0", "", "rate *= 0.9; x += rate", "rate", "x"),
    "array": ("velocity = np.zeros(4)", "", "velocity += 0.1; x += velocity", "velocity", "x"),
    "loader": (BATCHES, "", "batch = next(batches); x += batch", "batches", "x"),
    "rebound": ("", "", "x = x * 1.5", "x", "x"),
    "swapped": (FIELDS, "w=both.w", "both.w[:] = both.u * 1.5; both.u, both.w = both.w, both.u", "both", "x"),
    "load": (FORGETFUL, "clock=clock", "clock.ticks += 1", "clock/ticks", "clock/ticks"),
}


@pytest.mark.parametrize("kind", PLANTED)
def test_names_the_omission(kind):
    setup, tracked, body, name, path = PLANTED[kind]
    report = drill(script(LOOP.format(setup=setup, tracked=tracked, body=body)))
    assert (report["verdict"], report["exit_code"], report["step"]) == ("diverged", 1, 4)
    assert named(report) == [(kind, name)]
    assert path in [each["path"] for each in report["differences"]]


def test_a_tracked_buffer_that_swaps_with_an_untracked_one():
    words = script(LOOP.format(setup="new = np.zeros(4)", tracked="", body="new[:] = x * 1.5; x, new = new, x"))
    assert named(drill(words, "--steps", 3)) == [("swapped", "x")]


def test_names_torch_objects_in_a_function():
    words = script("""
        import torch

        def main():
            torch.manual_seed(0)
            model, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            head_optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
            ckpt = relume.Checkpointer("run")
            ckpt.track(model=model, optimizer=optimizer)
            for step in ckpt.steps(100):
                loss = head(model(torch.randn(8, 4))).square().mean()
                loss.backward()
                for each in (optimizer, head_optimizer):
                    each.step()
                    each.zero_grad()
                scheduler.step()

        main()
    """)
    report = drill(words)
    assert named(report) == [("optimizer", "head_optimizer"), ("scheduler", "scheduler"), ("module", "head")]
    assert "`scheduler` (LambdaLR, main() in train.py) is not tracked" in report["causes"][1]["text"]
    assert report["differences"][0] == {
        "path": "optimizer/(group 0)/lr",
        "ranks": [0],
        "expected": repr(0.001 * (1 / 5)),
        "found": repr(0.001 * (1 / 2)),
    }


def test_a_scheduler_is_caught_before_it_first_acts():
    setup = """
class Scheduler:
    steps = 0
    def state_dict(self): return vars(self)
    def load_state_dict(self, state): vars(self).update(state)
decay = Scheduler()
"""
    words = script(LOOP.format(setup=setup, tracked="", body="decay.steps += 1; x += 0.1 ** (decay.steps // 1000)"))
    report = drill(words, "--steps", 4)
    assert (report["verdict"], named(report)) == ("diverged", [("scheduler", "decay")])


def test_a_counter_that_only_serves_the_log_is_a_note():
    report = drill(script(LOOP.format(setup="seen = 0", tracked="", body="seen += 4; x += 1")), "--steps", 4)
    assert report["verdict"] == "exact"
    assert "a restart loses seen" in report["notes"][0]


@pytest.mark.parametrize(
    ("loop", "says"),
    [("range(1, 50)", "went on with step 1"), ("range(start, 50)", "step 2 ran again")],
    ids=["from the top", "off by one"],
)
def test_a_loop_that_starts_at_the_wrong_step(loop, says):
    words = script(f"""
        x = np.ones(4)
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        start = ckpt.resume()
        for step in {loop}:
            x *= 1.5
            ckpt.step(step)
    """)
    report = drill(words)
    assert (report["verdict"], named(report)) == ("diverged", [("loop", "resume()")])
    assert says in report["causes"][0]["text"]


def test_a_draw_after_resume():
    words = script("""
        np.random.seed(0)
        x = np.ones(4)
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        ckpt.resume()
        np.random.normal(size=4)
        for step in ckpt.steps(50):
            x += np.random.normal(size=4)
    """)
    assert named(drill(words)) == [("draw", "(generators)/numpy")]


def test_a_rerun_that_starts_afresh_is_not_exact():
    words = script("""
        x = np.ones(4)
        ckpt = relume.Checkpointer(f"run-{time.time_ns()}")
        ckpt.track(x=x)
        for step in ckpt.steps(50):
            x[:] = step
    """)
    report = drill(words)
    assert (report["verdict"], report["exit_code"], named(report)) == ("not resumed", 1, [("directory", "directory")])
    assert "started afresh" in report["summary"]


def test_a_script_that_never_resumes():
    words = script("""
        x = np.ones(4)
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        for step in range(1, 50):
            x[:] = step
            ckpt.save(step)
    """)
    report = drill(words)
    assert (report["verdict"], named(report)) == ("not resumed", [("loop", "resume()")])


@pytest.mark.parametrize(
    ("setup", "draw", "name"),
    [("rng = np.random.default_rng()", "rng.normal()", "rng"), ("", "random.random()", "(generators)/python")],
)
def test_a_script_that_is_not_deterministic_is_told_apart(setup, draw, name):
    report = drill(script(LOOP.format(setup=setup, tracked="", body=f"x += {draw} if step > 4 else 1")))
    assert (report["verdict"], report["exit_code"], report["step"]) == ("not deterministic", 1, 5)
    assert (named(report), report["launches"]) == ([("seed", name)], 2)


def test_a_tracked_clock_can_be_ignored():
    words = script(LOOP.format(setup="stats = {}", tracked="stats=stats", body="x += 1; stats['time'] = time.time()"))
    assert named(drill(words)) == [("clock", "stats/time")]
    assert drill(words, "--ignore", "stats/t*", "--steps", 3)["verdict"] == "exact"


@pytest.mark.parametrize(
    ("ignored", "verdict"),
    [
        (["times/0", "box/rngs/eval"], "exact"),
        (["times[0]", "box.rngs['eval']"], "exact"),
        (["times", "box"], "exact"),
        (["times", "box/rng"], "diverged"),
    ],
)
def test_ignore_takes_paths_and_the_names_of_variables(ignored, verdict):
    setup = "import types; times, box = [0.0], types.SimpleNamespace(rngs={'eval': np.random.default_rng(0)})"
    body = "x += 1; times[0] = time.time(); box.rngs['eval'].normal()"
    words = script(LOOP.format(setup=setup, tracked="times=times", body=body))
    assert drill(words, *(f"--ignore={each}" for each in ignored), "--steps", 3)["verdict"] == verdict


def test_state_that_never_changes_proves_nothing():
    report = drill(script(LOOP.format(setup="", tracked="", body="pass")), "--steps", 3)
    assert (report["verdict"], report["exit_code"]) == ("not drilled", 2)
    assert "nothing to prove" in report["summary"]


def test_names_are_shown_as_text():
    body = "rate *= 0.5; stats['\\x1b[31m[bold]'] = f'\\x1b[2J{rate}'"
    result = invoke(script(LOOP.format(setup="stats = {}; rate = 1", tracked="stats=stats", body=body)), "--steps", 3)
    assert "\x1b" not in result.output
    assert "[bold]" in result.stdout
    assert "likely cause: the variable `rate` (train.py, 0.5 after the restart, not 0.25)" in result.stdout
