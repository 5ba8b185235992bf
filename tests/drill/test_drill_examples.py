"""Every example passes the drill."""

import os
import sys

import pytest

from tests.drill.drilling import assert_exact, drill, unreached
from tests.support.processes import ROOT, mpiexec, torchrun

pytestmark = pytest.mark.slow

HEAT = ROOT / "examples/heat"
LANGUAGE_MODEL = ROOT / "examples/language_model/train.py"
KNOWLEDGE_GRAPH = ROOT / "examples/knowledge_graph/train.py"


def test_heat_with_a_checkpointer():
    report = drill([*mpiexec(2), HEAT / "with_checkpointer.py", "--size", 32], "--erase-node")
    assert_exact(report, ranks=2)
    assert (report["notes"], {each.partition(".cut")[0] for each in os.listdir()}) == ([], {"series.csv"})
    crash = "with_checkpointer.py:32-33, under `if step == options.crash_at`"
    assert unreached(report) == [("steps 9 to 500", 500), (crash, None)]


def test_heat_with_comb():
    os.makedirs("runs/comb")
    report = drill([*mpiexec(6), HEAT / "with_comb.py", "--size", 32, "--every", 3], "--erase-node", "--steps", 4)
    assert_exact(report, ranks=6)
    assert (report["erased_nodes"], os.listdir("runs/comb")) == (["rank5", "rank0"], [])


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_language_model_on_three_ranks():
    report = drill([*torchrun(3), LANGUAGE_MODEL, "run"], "--erase-node")
    assert_exact(report, ranks=3)
    assert (report["notes"], os.listdir()) == ([], [])


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_knowledge_graph_on_two_ranks_across_epochs():
    report = drill([*torchrun(2), KNOWLEDGE_GRAPH, "run", "--entities", 100, "--batch-size", 128], "--steps", 12)
    assert_exact(report, ranks=2)
    assert (report["notes"], os.listdir()) == ([], [])


def test_language_model_alone():
    report = drill([sys.executable, LANGUAGE_MODEL, "run"])
    assert_exact(report)
    assert (report["notes"], os.listdir()) == ([], [])
    assert unreached(report) == [
        ("steps 9 to 300", 300),
        ("train.py:114, under `if ranks > 1`", None),
        ("train.py:52, past `if step < WARM_UP_STEPS`", None),
    ]
