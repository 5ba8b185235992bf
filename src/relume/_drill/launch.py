"""One launch of the user's command, with the probe in it, up to its end or its kill."""

from __future__ import annotations

import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from relume._drill.outputs import Outputs
from relume._drill.trace import PLAN_VARIABLE, TRIPWIRE, Plan, Trace

_CODE = Path(__file__).parent
_POLL_S = 0.03
_STRAGGLER_S = 5.0
_MAX_TEXT_BYTES = 256 << 10
_UNREACHED = "so the drill can't send its checkpoints to a scratch folder."
_EXTEND_PATH = "Set PYTHONPATH before `relume drill`, or extend it: PYTHONPATH=more:$PYTHONPATH."


def why_unsupported(words: list[str]) -> str | None:
    """Why this command is not to be started at all."""
    if shutil.which(words[0]) is None:
        hint = (
            f" To run a script, put python before it: -- python {words[0]}"
            if words[0].endswith(".py")
            else " Check its name and PATH."
        )
        return f"{words[0]} is not a program that can be run.{hint}"
    texts = {"the command": " ".join(words), **{word: _shell_text(word) for word in words}}
    is_compiled = any(map(_links_library, {*words, *re.findall(r"[\w./+-]+", " ".join(texts.values()))}))
    for source, text in texts.items():
        if re.search(r"\benv +-i\b|-g?envnone\b", text):
            return f"{source} clears the environment, {_UNREACHED} Let the job inherit it."
        if is_compiled:  # the library's Python heeds neither of the following
            continue
        if flag := re.search(r"\bpython[\d.]*(?: +-[bBdOPqRsuvx]+| +-[WX] *\S+)* +(-[bBdOPqRsuvx]*[IES])", text):
            advice = "Leave out python's -I, -E and -S."
            return f"{source} runs Python with {flag[1]}, which leaves out sitecustomize, {_UNREACHED} {advice}"
        if re.search(r"\bPYTHONPATH=(?!.*\$\{?PYTHONPATH)|\bunset +PYTHONPATH\b", text):
            return f"{source} replaces PYTHONPATH, {_UNREACHED} {_EXTEND_PATH}"
    return None


def _links_library(word: str) -> bool:
    """Whether `word` names a program that is linked with libcombined.so."""
    if (path := shutil.which(word)) and os.path.isfile(path):
        with (
            suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return data[:4] == b"\x7fELF" and data.find(b"libcombined.so\0") >= 0
    return False


def _why_missed(output: str) -> str | None:
    """Why a process with that output has opened a run without the probe, if one has."""
    if TRIPWIRE not in output:
        return None
    if "COMB_Init failed" in output:
        return (
            f"COMB_Init runs without the drill, {_UNREACHED} A compiled program needs ${PLAN_VARIABLE}, and a "
            "libcombined.so from this Relume's `relume comb-install`. A Python script needs the drill's PYTHONPATH."
        )
    return f"a wrapper drops the drill's PYTHONPATH or has Python ignore it, {_UNREACHED} {_EXTEND_PATH}"


def _shell_text(word: str) -> str:
    """The code of the shell script that `word` names, if it names one."""
    if os.path.isfile(word):
        with suppress(OSError), open(word, errors="replace") as file:
            text = file.read(_MAX_TEXT_BYTES)
            if word.endswith((".sh", ".bash")) or re.match(r"#!.*\b(ba|da|z)?sh\b", text):
                return re.sub(r"(?m)^\s*#.*", "", text)
    return ""


class Launcher:
    """The user's command with its scratch folder, ready to be run again and again."""

    def __init__(self, words: list[str], scratch: Path, timeout_s: float, splits_nodes: bool) -> None:
        self.count = 0
        self.outputs = Outputs(scratch)
        self._words = words
        self._scratch = scratch
        self._disks = scratch / "disks"
        self._timeout_s = timeout_s
        self._splits_nodes = splits_nodes
        self._rank_count: int | None = None
        (scratch / "site").mkdir()
        shutil.copyfile(_CODE / "startup.py", scratch / "site" / "sitecustomize.py")

    def erase(self, node: str | None = None) -> None:
        """Erase a node's checkpoints, or all."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self._disks if node is None else self._disks / "nodes" / node)

    def launch(self, most_steps: int, save_after: int | None = None) -> Trace:
        """Run it, and kill it after `most_steps` steps, or a step after the save that `save_after` asks for."""
        self.count += 1
        folder = self._scratch / f"launch-{self.count}"
        folder.mkdir()
        node = os.environ.get("RELUME_NODE")
        plan = Plan(str(self._disks), str(folder), most_steps, save_after, self._splits_nodes, node, self._timeout_s)
        trace, log = Trace(folder), folder / "output.txt"
        with (
            log.open("wb") as output,
            # Leaving the `with`, however that happens, closes the supervisor's input: its order to kill.
            subprocess.Popen(
                [sys.executable, "-I", "-S", str(_CODE / "supervisor.py"), *self._words],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self._environment(plan),
                start_new_session=True,
            ) as supervisor,
        ):
            try:
                trace.failure = self._follow(supervisor, trace)
            finally:
                supervisor.communicate()
        trace.read()
        self.outputs.look(trace)
        self._rank_count = self._rank_count or len(trace.ranks)
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _MAX_TEXT_BYTES, 0))
            text = file.read().decode(errors="replace")
        trace.refusal, trace.output = trace.refusal or _why_missed(text), _error_excerpt(text)
        return trace

    def _environment(self, plan: Plan) -> dict[str, str]:
        paths = [str(self._scratch / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "RELUME_NODE": TRIPWIRE,
            PLAN_VARIABLE: json.dumps(plan),
        }

    def _follow(self, supervisor: subprocess.Popen[bytes], trace: Trace) -> str | None:
        """Wait until it is time to kill. Returns what went wrong, if anything did."""
        news_s = time.monotonic()
        while supervisor.poll() is None:
            time.sleep(_POLL_S)
            if trace.read():
                news_s = time.monotonic()
            ranks, quiet_s = trace.ranks.values(), time.monotonic() - news_s
            if trace.refusal:
                return None
            if ranks and all(rank.is_halted for rank in ranks):
                if len(ranks) >= (self._rank_count or max(rank.job_size for rank in ranks)):
                    return None
                if not self._rank_count and quiet_s > _STRAGGLER_S:  # not every rank has a Checkpointer
                    return None
            if quiet_s > self._timeout_s:
                return f"ended no step for {self._timeout_s:g} s (if it is only slow, raise --timeout)"
        return f"exited with code {supervisor.returncode}" if supervisor.returncode else None


def _error_excerpt(text: str) -> list[str]:
    """The end of the first traceback, which launchers bury under their own; else the end of the output."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    start = next((index for index, line in enumerate(lines) if "Traceback (most recent call last)" in line), None)
    if start is not None:
        raised = re.compile(r"(\[rank\d+\]: )?[\w.]+(Error|Exception)\b")
        end = next((index for index in range(start, len(lines)) if raised.match(lines[index])), len(lines))
        lines = lines[: end + 1]
    return [line[:500] for line in lines[-15:]]
