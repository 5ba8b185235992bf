"""What every verb owes a user: one line on a wrong folder, names as text, and no need of torch."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import relume
from relume._cli import output
from relume._format import document
from tests.support import processes
from tests.support.command import contents, flip, make_run, newest, relume_, save_alone

VERBS = {
    "ls": lambda run, out: ["ls", run],
    "show": lambda run, out: ["show", run],
    "verify": lambda run, out: ["verify", run],
    "repair": lambda run, out: ["repair", run],
    "repair --to": lambda run, out: ["repair", run, "--to", out],
    "copy": lambda run, out: ["copy", run, out],
    "diff": lambda run, out: ["diff", run, run],
    "export": lambda run, out: ["export", run, "-o", out],
    "prune": lambda run, out: ["prune", run, "--keep", 1, "--damaged"],
    "tag": lambda run, out: ["tag", run, "name"],
    "mark-bad": lambda run, out: ["mark-bad", run],
    "import": lambda run, out: ["import", run, out],
}
ON_RUNS = [verb for verb in VERBS if verb != "import"]
HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202e :smile:\nforged"


def foreign(folder):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "train.csv").write_text("1,2")
    (folder / "notes.txt").write_text("mine")


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    ("prepare", "causes"),
    [
        (lambda folder: None, ["does not exist"]),
        (lambda folder: folder.mkdir(), ["is empty"]),
        (foreign, ["is not a Relume run", "is no folder of DCP's or Hugging Face's"]),
        (lambda folder: folder.write_text("some text"), ["is a file", "is neither"]),
    ],
    ids=["missing", "empty", "foreign", "file"],
)
def test_a_wrong_folder_gets_one_line_and_is_left_alone(tmp_path, verb, prepare, causes):
    prepare(tmp_path / "run")
    before = sorted(tmp_path.rglob("*"))
    answer = relume_(*VERBS[verb](tmp_path / "run", tmp_path / "out"), "--json", code=2)
    [line] = answer.err.splitlines()
    assert str(tmp_path / "run") in line
    assert any(cause in line for cause in causes)
    assert line == f"relume: {answer.json['error']}"
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("verb", ON_RUNS)
@pytest.mark.parametrize("pattern", ["commits/*.json", "*.safetensors"])
def test_a_damaged_folder_gets_the_cause(tmp_path, verb, pattern):
    run = save_alone(tmp_path / "run", weights=np.arange(9.0))
    flip(newest(run, pattern))
    answer = relume_(*VERBS[verb](run, tmp_path / "out"), code=None)
    if pattern == "*.safetensors" and verb in ("ls", "tag", "mark-bad"):  # these read no data
        assert answer.code == 0
    elif verb == "prune":
        assert (answer.code, "no sound checkpoint would stay" in answer.err) == (2, True)
    else:
        assert "fails its checksum" in answer.out + answer.err
        assert answer.code == (0 if verb == "ls" else 3)
    assert newest(run, pattern).exists()
    assert not [name for name in contents(tmp_path / "out") if verb != "copy" or name.startswith(("data", "commits"))]


@pytest.mark.parametrize("verb", ON_RUNS)
def test_a_newer_format_is_refused_and_nothing_changes(tmp_path, verb):
    run = make_run(tmp_path / "run", 1)
    record = newest(tmp_path, "commits/*.json")
    fields = json.loads(record.read_bytes())
    del fields["checksum"]
    record.write_bytes(document.seal("record", fields | {"format": document.VERSION + 1}))
    before = contents(tmp_path)
    assert "Upgrade Relume" in relume_(*VERBS[verb](run, tmp_path / "out"), code=2).err
    assert contents(tmp_path) == before


def test_near_misses_say_what_to_type(tmp_path):
    run = make_run(tmp_path / "run", 2)
    assert f"'{run}'" in relume_("ls", tmp_path / "run", code=2).err
    assert "no folder matches" in relume_("ls", tmp_path / "other" / "{node}", code=2).err
    assert "Steps: 1, 2." in relume_("show", run, "--step", 7, code=2).err
    assert "not both" in relume_("show", run, "--step", 1, "--tag", "x", code=2).err
    assert "which has field, stats" in relume_("show", run, "--only", "model", code=2).err
    assert "is not a folder that exists" in relume_("ls", run, "--archive", tmp_path / "none", code=2).err
    assert "Relume run already" in relume_("import", tmp_path / "run" / "n0", tmp_path / "out", code=2).err
    other = save_alone(tmp_path / "second", stats={})
    assert "two different runs" in relume_("verify", run, other, code=2).err
    with relume.Checkpointer(tmp_path / "unsaved") as ckpt:
        ckpt.resume()
    assert "committed none" in relume_("ls", tmp_path / "unsaved", code=2).err


def test_launcher_variables(tmp_path, monkeypatch):
    run = save_alone(tmp_path, stats={})
    monkeypatch.setenv("WORLD_SIZE", "8")  # as in a shell inside a training pod
    relume_("verify", run)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "runs in one process" in relume_("export", run, "-o", tmp_path / "out", code=2).err


def hostile_run(folder, value):
    state = {HOSTILE: np.full(3, value), "text": HOSTILE}
    return save_alone(folder, metrics={HOSTILE: HOSTILE}, tag="[red]t[/] \u202e", **{HOSTILE: state})


@pytest.mark.parametrize("is_terminal", [False, True])
def test_names_are_text(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("COLUMNS", "600")
    first, second = hostile_run(tmp_path / "a", 1), hostile_run(tmp_path / "b", 2)
    for arguments in (["ls", first], ["show", first], ["diff", first, second], ["show", first, "--only", "nothing"]):
        answer = relume_(*arguments, code=None)
        text = answer.out + answer.err
        assert r"[bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202e :smile:" in text
        assert not any(each in text for each in ("\x1b[2J", "\x07", "\u202e", "\nforged"))
    assert relume_("ls", first, "--json").json["checkpoints"][0]["metrics"] == {HOSTILE: HOSTILE}


def test_long_work_reports_to_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_LOG_EVERY_S", 0.0)
    answer = relume_("verify", save_alone(tmp_path, weights=np.zeros(125_000)), "--json")
    assert answer.json["state"] == "sound"
    assert re.fullmatch(r"relume: reading: (1[.0-9]* MB) of \1", answer.err.splitlines()[-1])


@pytest.mark.slow
def test_the_installed_command_draws_a_bar_on_a_terminal(tmp_path):
    run = save_alone(tmp_path, weights=np.zeros(1000))
    ours, theirs = pty.openpty()
    command = [processes.BIN / "relume", "verify", run, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=processes.environment(TERM="xterm")
    ) as verify:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):  # the end of a terminal
            while data := os.read(ours, 4096):
                drawn += data
        os.close(ours)
        assert json.load(verify.stdout)["state"] == "sound"
    assert b"reading" in drawn


def test_version():
    assert relume_("--version").out == f"relume {relume.__version__}\n"


WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
from relume._cli import app
for arguments in json.loads(sys.argv[1]):
    print("exit", arguments[0], app(arguments, standalone_mode=False))
"""


@pytest.mark.slow
def test_no_verb_needs_torch_but_for_torchs_formats(tmp_path):
    import torch

    model = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3).bfloat16()).sum().backward()
    optimizer.step()
    extras = {"dtype": torch.float16, "generator": torch.Generator(), "sparse": torch.eye(2).to_sparse()}
    run = save_alone(tmp_path / "run", model=model, optimizer=optimizer, extras=extras)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    verbs = [VERBS[verb](run, tmp_path / verb) for verb in ON_RUNS] + [
        ["export", run, "--step", 1, "--only", "model", "-o", tmp_path / "model.safetensors"],
        ["import", tmp_path / "model.safetensors", tmp_path / "again"],
        ["import", tmp_path / "model.pt", tmp_path / "never"],
    ]
    _, text = processes.run([sys.executable, "-c", WITHOUT_TORCH, json.dumps([[*map(str, each)] for each in verbs])])
    codes = [line.split()[2] for line in text.splitlines() if line.startswith("exit ")]
    assert codes == ["0"] * (len(verbs) - 1) + ["2"], text
    assert "'torch' extra" in text
    fresh = torch.nn.Linear(3, 2).bfloat16()
    relume.open(tmp_path / "again").load_into(model=fresh)
    assert torch.equal(fresh.weight, model.weight)


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with relume.Checkpointer("runs/gpt") as ckpt:
        ckpt.track(model={"weight": np.ones(3)})
        ckpt.save(1)
        ckpt.save(2)
    (tmp_path / "config.json").write_text("{}")
    commands = re.findall(r"^relume (.*)", (processes.ROOT / "docs/command.md").read_text(), re.MULTILINE)
    assert {each.split()[0] for each in commands} == {"stats", *(verb.split()[0] for verb in ON_RUNS)}
    for each in commands:
        relume_(*each.split())
