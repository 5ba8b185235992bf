"""The manual's programs and terminal sessions. Those of frameworks, launchers and the drill have their own tests."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import relume
from tests.launch import jobs
from tests.support.command import relume_
from tests.support.processes import ROOT, mpiexec, run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)


def follow_the_sessions(page):
    """Each line after a command must be in its output, in order. An ellipsis stands for anything."""
    for entry in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *lines = entry.splitlines()
        code, output = run(["bash", "-c", command], check=False, **jobs.ENVIRONMENT)
        assert (code != 0) == ("CRASH_AT" in command), output
        assert re.search(".*".join(map(re.escape, "…".join(lines).split("…"))), output, re.DOTALL), (command, output)


@pytest.mark.slow
def test_the_tutorial():
    Path("train.py").write_text(script := blocks("tutorial")[0])
    follow_the_sessions("tutorial")
    Path("train.py").write_text(script.replace("optimizer=optimizer, ", ""))
    assert re.search(
        "diverged.*cause: the optimizer", run(["relume", "drill", "--", "python", "train.py"], check=False)[1], re.S
    )


@pytest.mark.slow
def test_the_solver_that_loses_a_node():
    Path("solve.py").write_text(blocks("simulations")[0])
    follow_the_sessions("simulations")
    u = np.sin(np.arange(1200) / 50)
    for _ in range(500):
        u = 0.5 * u + 0.25 * (np.roll(u, 1) + np.roll(u, -1))
    assert np.array_equal(relume.open("disks/{node}")["u"], u)


def test_the_fragments_on_simulations():
    _, ghosted, owned, particles, output, ensemble = blocks("simulations")
    names = {"np": np, "relume": relume, "total_cells": 2, "owned": 2, "member": 0, "state": {}}
    names |= {"values": np.zeros((3, 3)), "global_numbers": np.array([1, 0, 1])}
    with relume.Checkpointer("run") as names["ckpt"]:
        for name, block in (("ghosted", ghosted), ("owned", owned)):
            exec(block, names)
            names["ckpt"].track(**{name: names["cells"]})
        exec(output, names)
        exec(particles, names)
        names["ckpt"].save(1)
    exec(ensemble, names)
    names["ckpt"].save(1, wait=True)
    assert [[*relume.open(each)] for each in ("run", "runs/ensemble")] == [
        ["ghosted", "owned", "particles", "series"],
        ["member0"],
    ]


def test_healing_and_then_troubleshooting():
    exec(blocks("healing")[0].replace("runs/heal", "runs/gpt").replace("every=50", "every=2, keep=None"), {})
    for line in "".join(blocks("troubleshooting", "sh")).splitlines():
        relume_(*line.split()[1:])
    assert [each["step"] for each in relume_("ls", "runs/gpt", "--json").json["checkpoints"] if each["bad"]] == [2]


def test_the_loop_over_epochs():
    import relume.torch

    seen, ends = [], []
    names = {"relume": relume, "dataset": range(64), "model": {}, "optimizer": {}, "train": seen.extend}
    with relume.Checkpointer("run", every=3) as ckpt:
        exec(
            blocks("data-loading")[0].replace("workers=4", "workers=0"),
            names | {"ckpt": ckpt, "end_of_epoch": lambda: ends.append(1)},
        )
    assert (len(seen), len(ends), relume.open("run").step) == (640, 10, 20)


@pytest.mark.slow
def test_the_five_calls_in_python(tmp_path):
    Path("checkpoints").mkdir()
    Path("config.ini").write_text(blocks("c-and-fortran", "ini")[0])
    jobs.run([*mpiexec(6), "-c", blocks("c-and-fortran")[0]], tmp_path)
    checkpoint = relume.open("checkpoints")
    assert (checkpoint.step, np.frombuffer(checkpoint["buffer0"]).tolist()) == (3, [3] * 1000)


def test_the_api_page_runs(capsys):
    checkpointer, events, functions = blocks("api")
    for program in (checkpointer, functions):
        exec(program, {})  # each asserts its own result
    exec(events, {})
    assert capsys.readouterr().out == events.rpartition("# ")[2]


def test_the_page_on_objects():
    exec(blocks("objects")[0], {"__name__": "colony"})  # it asserts its own result


def test_the_page_on_proof():
    Path("walk.py").write_text(blocks("proof")[0])
    output = run(["python", "walk.py"])[1]
    assert "relume: tracking rng, u, t\n" in output and "Warning" not in output


def test_the_api_page_names_every_option_and_method():
    page = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/troubleshooting.md").read_text()
    members = [name for kind in (relume.Checkpointer, relume.Checkpoint) for name in vars(kind) if name[0] != "_"]
    names = [*relume.__all__, *members, *inspect.signature(relume.Checkpointer).parameters]
    assert [name for name in names if not re.search(rf"[`.# ]{name}[`(:\n]", page)] == []


def test_the_kubernetes_job_has_shared_memory_for_nccl_and_loaders():
    pod = yaml.safe_load((ROOT / "examples/kubernetes/job.yaml").read_text())["spec"]["template"]["spec"]
    (name,) = (each["name"] for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == "/dev/shm")
    assert {"name": name, "emptyDir": {"medium": "Memory"}} in pod["volumes"]
