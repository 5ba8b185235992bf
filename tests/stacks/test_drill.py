"""The drill sees into a real library's object."""

from tests.drill.conftest import survivors  # noqa: F401
from tests.drill.drilling import drill, named, script


def test_an_environment_that_starts_over_is_named_and_a_progress_bar_is_not():
    words = script("""
        import gymnasium, tqdm

        world, bar, counts = gymnasium.make("CartPole-v1"), tqdm.tqdm(), {"steps": 0}
        world.reset(seed=0)
        ckpt = relume.Checkpointer("run")
        ckpt.track(counts=counts)
        for step in ckpt.steps(8):
            world.step(step % 2)
            counts["steps"] += 1
            bar.update()
    """)
    report = drill(words, "--steps", 3)
    assert (report["verdict"], named(report)) == ("diverged", [("object", "world")])


def test_accelerate_is_exact_and_loses_nothing_of_relumes_own():
    words = script("""
        import accelerate, torch, relume.accelerate

        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True)
        model, loader = accelerator.prepare(torch.nn.Linear(2, 1), torch.utils.data.DataLoader(torch.ones(6, 2), 2))
        with relume.accelerate.attach(accelerator, "run") as ckpt:
            step = ckpt.resume()
            for epoch in range(loader.epoch, 3):
                for batch in loader:
                    accelerator.backward(model(batch).sum())
                    step += 1
                    ckpt.step(step)
    """)
    report = drill(words, "--steps", 8)
    assert report["verdict"] == "exact" and "_loader" not in str(report)
