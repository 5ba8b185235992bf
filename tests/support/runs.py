"""A small job, and what its folder holds."""

import relume


def steps_in(folder):
    return [each.step for each in relume.checkpoints(folder)]


def train(folder, total, resume=None, losses=None, **options):
    """Returns the steps that ran. The state is the list of all steps so far."""
    ran, state = [], {"steps": []}
    with relume.Checkpointer(folder, **{"every": 1} | options) as ckpt:
        ckpt.track(state=state)
        done = ckpt.resume(**resume or {})
        assert state["steps"] == list(range(1, done + 1))
        for step in ckpt.steps(total):
            ran.append(step)
            state["steps"].append(step)
            if losses:
                ckpt.report(loss=losses[step - 1])
    return ran
