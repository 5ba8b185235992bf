"""Of the variables that a restart has lost, the drill names those that the loop acts on."""

import textwrap

import pytest

from tests.drill.drilling import drill, named, script

pytestmark = pytest.mark.slow

HELPERS = """
import logging, types

def draw():
    return np.random.normal(size=3)

def log(text):
    print(text)

def update_and_log(weights, inputs):
    weights += inputs
    print(weights)

class Feeder:
    def __init__(self):
        self.ahead, self.served = draw(), 0
    def take(self):
        self.served += 1
        ready, self.ahead = self.ahead, draw()
        return ready

np.random.seed(2)
"""

LOOP = """
x, scratch = np.ones(3), np.zeros(3)
loss, rounds, tokens, history, stats, began = None, 0, 0, [], {{"calls": 0}}, time.time()
ckpt = relume.Checkpointer("run")
ckpt.track(x=x)
{setup}
for step in ckpt.steps(100):
    if loss is not None:
        logging.info("last loss %.3f", loss)
    {body}
    scratch[:] = x * x
    loss = float(scratch.sum())
    history.append(loss)
    rounds += 1
    tokens = tokens + 3
    stats["calls"] += 1
    if rounds % 2 == 0:
        speed = tokens / max(time.time() - began, 1)
        log(f"{{rounds}}: {{speed}} {{stats}} {{np.mean(history)}}")
"""

CASES = {
    "array": ("ahead = draw()", "x += ahead; ahead = draw()", ["ahead"]),
    "pair": ("a, b = draw(), draw()", "x += a * b; a, b = draw(), draw()", ["a", "b"]),
    "number": ("gain = 0.0", "x += gain; gain = step / 2", ["gain"]),
    "in place": ("ahead = draw()", "x += ahead.T; np.copyto(ahead, draw())", ["ahead"]),
    "whole dict": ("ahead = {'a': draw()}", "x += sum(ahead.values()); ahead = {'a': draw()}", ["ahead['a']"]),
    "item": ("stats['a'] = draw()", "x += stats['a']; stats['a'] = draw()", ["stats['a']"]),
    "attribute": ("box = types.SimpleNamespace(a=draw())", "x += box.a; box.a = draw()", ["box.a"]),
    "method": ("feeder = Feeder()", "x += feeder.take()", ["feeder.ahead"]),
    "helper that also logs": ("ahead = draw()", "update_and_log(x, ahead); ahead = draw()", ["ahead"]),
    "set after resume": ("ckpt.resume(); ahead = np.zeros(3)", "x += ahead; ahead = np.full(3, step)", ["ahead"]),
    "counter": ("count = 0", "count += 1; rate = 1 / count; x += rate", ["count"]),
    "counter in a condition": ("count = 0", "count += 1\n    if count % 2: x *= 1.5", ["count"]),
    "counter and batch": ("n, ahead = 0, draw()", "n += 1; x += ahead / n; ahead = draw()", ["ahead", "n"]),
    "none of them": ("", "x += step; os.environ['N'] = os.getenv('N', '') + '.'; x += len(os.environ['N'])", [""]),
}


@pytest.mark.parametrize(("case", "is_local"), [*((case, False) for case in CASES), ("pair", True), ("method", True)])
def test_only_the_cause_is_named(case, is_local):
    setup, body, names = CASES[case]
    loop = LOOP.format(setup=setup, body=body)
    if is_local:
        loop = f"def main():{textwrap.indent(loop, '    ')}main()\n"
    report = drill(script(HELPERS, loop), "--steps", 4)
    assert (report["verdict"], [name for _, name in named(report)]) == ("diverged", names)


def test_a_torch_loop_that_fetches_its_next_batch_early():
    words = script("""
        import torch

        class Net(torch.nn.Linear):
            passes = 0
            def forward(self, inputs):
                self.passes += 1
                return super().forward(inputs)

        def get_batch():
            return torch.randn(8, 4), torch.randn(8, 1)

        def main():
            torch.manual_seed(0)
            model = Net(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            X, Y = get_batch()
            step, local_steps, loss, smooth = 0, 0, None, -1.0
            ckpt = relume.Checkpointer("run")
            ckpt.track(model=model, optimizer=optimizer)
            step = ckpt.resume()
            while step < 50:
                for _ in range(2):
                    with torch.enable_grad():
                        loss = (model(X) - Y).square().mean()
                    X, Y = get_batch()
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if local_steps >= 1:
                    smooth = loss.item() if smooth < 0 else 0.9 * smooth + 0.1 * loss.item()
                print(smooth, model.passes)
                local_steps += 1
                step += 1
                ckpt.step(step)

        main()
    """)
    assert named(drill(words, "--steps", 4)) == [("array", "X"), ("array", "Y")]
