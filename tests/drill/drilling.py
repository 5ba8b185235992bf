"""Running the drill on scripts that a test writes."""

import json
import sys
import textwrap

import typer

from relume._cli import programs
from tests.support.command import RUNNER

app = typer.Typer()
app.command()(programs.drill)

HEAD = "import os, random, sys, time\nimport numpy as np\nimport relume\n"

SOUND = """
    state = {"x": np.ones(4), "count": 0}
    rng = np.random.default_rng(1)
    ckpt = relume.Checkpointer(%s)
    ckpt.track(state=state, rng=rng)
    for step in ckpt.steps(1000):
        noise = rng.normal(size=4)
        state["x"] = state["x"] * 0.9 + noise
        state["count"] += 1
"""


def script(*parts, name="train.py"):
    """Write a script in the working directory. Returns the command that runs it."""
    with open(name, "w") as file:
        file.write(HEAD + "".join(map(textwrap.dedent, parts)))
    return [sys.executable, name]


def invoke(words, *options):
    return RUNNER.invoke(app, [*map(str, options), "--", *map(str, words)], catch_exceptions=False)


def drill(words, *options):
    result = invoke(words, "--json", *options)
    return json.loads(result.stdout) | {"exit_code": result.exit_code}


def named(report):
    return [(cause["kind"], cause["name"]) for cause in report["causes"]]


def unreached(report):
    return [(each["text"], each["steps"]) for each in report["unreached"]]


def assert_exact(report, ranks=1):
    assert report["verdict"] == "exact", json.dumps(report, indent=1)
    assert (report["exit_code"], report["ranks"], report["launches"]) == (0, ranks, 5)
    assert len(report["resumed_from"]) == 2 and len(report["compared_steps"]) >= 2
