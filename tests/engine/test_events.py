"""What monitoring hears of failures, and what no file or message may hold."""

import json
import warnings
from contextlib import suppress

import numpy as np
import pytest

import relume
from tests.support.command import relume_
from tests.support.faults import Faulty


def failures(events):
    return [(each["event"], each["step"]) for each in events if "failed" in each["event"]]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("trouble", ["the disk", "a value"])
def test_a_failed_save_gives_one_event(tmp_path, background, trouble):
    system, events, state = Faulty(), [], {"u": np.ones(3)}
    with relume.Checkpointer(system.folder(tmp_path), background=background, on_event=events.append) as ckpt:
        ckpt.track(state=state)
        ckpt.save(1, wait=True)
        system.fail("write", "safetensors") if trouble == "the disk" else state.update(handle=(each for each in ()))
        with pytest.raises(relume.SaveError):
            ckpt.save(2)
            ckpt.save(3)
    assert failures(events) == [("save_failed", 2)] and events[-1]["cause"]
    assert json.loads((tmp_path / "relume-events.jsonl").read_text().splitlines()[-1]) == events[-1]


@pytest.mark.filterwarnings("ignore:.*not in the archive yet")
def test_a_failed_copy_gives_one_event(tmp_path):
    system, events = Faulty(), []
    system.fail("write", "safetensors")
    ckpt = relume.Checkpointer(tmp_path / "run", archive=system.folder(tmp_path / "far"), on_event=events.append)
    ckpt.save(1)
    with pytest.raises(relume.SaveError):
        ckpt.close()
    assert failures(events) == [("archive_failed", 1)] and "No space" in events[-1]["cause"]


@pytest.mark.parametrize("inside", [False, True], ids=["in the loop", "in a state_dict"])
@pytest.mark.parametrize(
    "text",
    [
        "401 for https://reader:{}@data.invalid/part-3",
        "postgres://reader:a/b@{}@db.invalid:5432/x refused",
        "GET https://data.invalid/part?X-Amz-Signature={}&se=1",
        "login failed with {{'password': '{}'}}",
        "Command '['mysql', '--password', '{}']' failed",
        "sent Authorization: Bearer {}",
        "the key hf_0123456789{}0123456789 has expired",
        "the environment's {}-and-more is wrong",
        "x" * 70 + " https://reader:{}" + "y" * 50 + "@data.invalid/",
    ],
)
def test_no_secret_in_the_programs_error_reaches_a_file_or_a_message(tmp_path, monkeypatch, capsys, text, inside):
    class Failing:
        def state_dict(self):
            if is_armed:
                raise OSError(text.format("swordfish"))
            return {}

    monkeypatch.setenv("SERVICE_TOKEN", "swordfish-and-more")
    is_armed, failing = False, Failing()
    failing.load_state_dict = lambda state: None
    with warnings.catch_warnings(record=True), pytest.raises((OSError, relume.SaveError)) as raised:  # noqa: SIM117
        with relume.Checkpointer(tmp_path, every=1) as ckpt:
            ckpt.track(failing=failing)
            for step in ckpt.steps(3):
                if (is_armed := step == 2) and not inside:
                    failing.state_dict()
    said = str(raised.value) if inside else ""
    files = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert b"OSError" in files and b"swordfish" not in files and "swordfish" not in said + capsys.readouterr().err


@pytest.mark.parametrize("kind", [ConnectionResetError, RuntimeError])
def test_an_error_that_speaks_of_a_peer_is_still_the_scripts_own(tmp_path, kind):
    with suppress(kind), relume.Checkpointer(tmp_path) as ckpt:
        ckpt.resume()
        raise kind("Connection reset by peer")
    (incident,) = relume_("stats", tmp_path, "--json").json["incidents"]
    assert incident["cause"].startswith(kind.__name__)
