"""The notes on the job's own files."""

import os
import re
import shlex

import pytest

from tests.drill.drilling import assert_exact, drill, script

pytestmark = pytest.mark.slow


def noted(report, verb):
    return {re.search(r"rows (?:of|written to) (\S+?)\.? ", each)[1] for each in report["notes"] if verb in each}


def test_the_files_whose_rows_a_resume_repeats_or_wipes_are_named_and_no_others(tmp_path):
    for folder in ("out", "run"):
        os.mkdir(folder)
    with open("held.csv", "w") as file:
        file.write("a row of an earlier run\n")
    words = script("""
        away = open("../away.csv", "a")
        state = {"x": 0.0, "length": 0}
        ckpt = relume.Checkpointer("run")
        ckpt.track(state=state)
        resumed = ckpt.resume()
        held, wiped, raw = open("held.csv", "a"), open("wiped.csv", "w"), open("raw.bin", "ab")
        switched, cut = open("switched.csv", "a" if resumed else "w"), open("cut.csv", "a")
        cut.truncate(state["length"])
        print("starting", file=cut, flush=True)
        for step in ckpt.steps(100):
            state["x"] += 1
            for file in (away, held, wiped, switched, sys.stdout):
                print(step, time.time(), file=file)
            raw.write(np.float64(step).tobytes())
            for name in ("../closed.csv", "run/inside.csv"):
                with open(name, "a") as file:
                    print(step, file=file)
            os.system(f"echo {step} >> out/child.csv")
            with open("status.txt", "w") as file:
                print(step, time.time(), file=file)
            print(step, file=cut, flush=True)
            state["length"] = cut.tell()
    """)
    report = drill(["sh", "-c", f"exec >> job.log; {shlex.join(words)} | cat"], "--ignore", "state/length")
    assert_exact(report)
    outside = {str(tmp_path.resolve() / name) for name in ("away.csv", "closed.csv")}
    assert noted(report, "repeats") == {"held.csv", "switched.csv", "raw.bin", "out/child.csv", *outside}
    assert noted(report, "wipes") == {"wiped.csv"}
    assert any('track it as relume.Appended("held.csv")' in each for each in report["notes"])
