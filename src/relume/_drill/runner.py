"""The drill itself: two runs that are left alone, then one that is killed twice."""

from __future__ import annotations

import shutil
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from relume._drill import causes
from relume._drill.compare import Reference
from relume._drill.launch import Launcher, why_unsupported
from relume._drill.report import Cause, Report
from relume._drill.trace import RankTrace, Trace
from relume._drill.unreached import find_unreached
from relume._policy import amounts
from relume._state.nodes import GLOBALS
from relume._state.paths import is_under
from relume._text import printable, some
from relume.errors import CheckpointError

_LAUNCHES = 5
_FEWEST_STEPS = 3
_NEVER_REACHED = (
    "it never reached Relume: it made no Checkpointer, and got through no COMB_Init of Relume's. A compiled program "
    "must be built for this machine, and linked dynamically with the libcombined.so of `relume comb-install`."
)


def kill_points(count: int) -> tuple[int, int]:
    """After how many of `count` steps to save for each restart: one odd number and one even, with steps left."""
    first = (count - 2) // 3 + 1
    return first, count - 2 if (count - 2 - first) % 2 else count - 1


class Drill:
    """One drill of `steps` steps. It tells `say` of each launch."""

    _launcher: Launcher

    def __init__(self, steps: int, erases_node: bool, ignored: list[str], say: Callable[[str], None]) -> None:
        self._steps, self._erases_node, self._ignored, self._output = steps, erases_node, ignored, say
        self._rank_count = 0
        self._resumed_from: list[int] = []
        self._compared: set[int] = set()
        self._erased: list[str] = []
        self._lost_values: list[str] = []
        self._restarts: list[RankTrace] = []
        self._file_notes: list[str] = []

    def run(self, words: list[str], timeout: str, scratch_root: Path | None, keeps_scratch: bool) -> Report:
        """Drill the command `words`, in a new scratch folder under `scratch_root`."""
        try:
            is_number = timeout.replace(".", "", 1).isdecimal()
            timeout_s = amounts.seconds(float(timeout) if is_number else timeout, "--timeout")
        except CheckpointError as error:
            return Report("not drilled", str(error))
        if reason := why_unsupported(words):
            return Report("not drilled", reason)
        try:
            with ExitStack() as cleanup:
                _interrupt_on_signals(cleanup)
                scratch = Path(tempfile.mkdtemp(prefix="relume-drill-", dir=scratch_root)).absolute()
                if not keeps_scratch:
                    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
                self._launcher = Launcher(words, scratch, timeout_s, self._erases_node)
                reference = self._reference()
                self._kill_and_restart(reference)
                report = self._exact(reference)
        except Report as early:
            report = early
        except OSError as error:
            return Report("not drilled", f"the scratch folder can't be used ({error}). Name another with --scratch.")
        report.notes += self._file_notes
        report.scratch = str(scratch) if keeps_scratch else None
        report.resumed_from, report.compared_steps = self._resumed_from, sorted(self._compared)
        report.erased_nodes, report.ranks, report.launches = self._erased, self._rank_count, self._launcher.count
        return report

    def _say(self, doing: str) -> None:
        self._output(printable(f"[{self._launcher.count + 1}/{_LAUNCHES}] {doing}"))

    def _launch_fresh(self, doing: str, most_steps: int, save_after: int | None = None) -> Trace:
        self._say(doing)
        self._launcher.erase()
        launch = self._launcher.launch(most_steps, save_after)
        if launch.refusal:
            raise Report("not drilled", launch.refusal)
        count = len(launch.first.steps) if launch.ranks else 0
        if launch.failure:
            note = f"it had ended {count} steps. With --steps {count}, it is killed there."
            notes = [note] if count >= _FEWEST_STEPS else [] if launch.is_reached else [_NEVER_REACHED]
            raise Report("not drilled", f"the script {launch.failure}.", notes=notes, output=launch.output)
        if not self._rank_count and not count and not launch.is_reached:
            raise Report("not drilled", f"the script ended 0 steps, since {_NEVER_REACHED}", output=launch.output)
        if not self._rank_count and count < _FEWEST_STEPS:
            summary = (
                f"the script ended {count} steps, and a drill needs {_FEWEST_STEPS}. A step ends in a Checkpointer's "
                "steps(), step() or save(), or in COMB_Checkpoint()."
            )
            raise Report("not drilled", summary, output=[] if count else launch.output)
        self._rank_count = self._rank_count or len(launch.ranks)
        return launch

    def _reference(self) -> Reference:
        first = self._launch_fresh(f"running up to {self._steps} steps with no kill", self._steps)
        count = len(first.first.steps)
        second = self._launch_fresh("running them again, to see that the script is deterministic", count)
        reference = Reference(first.ranks, second.ranks, self._ignored)
        self._check_repeats(reference, second, count, "two runs with no kill")
        return reference

    def _check_repeats(self, reference: Reference, launch: Trace, count: int, runs: str) -> None:
        if shortfall := _shortfall(reference, launch, count):
            raise Report("not deterministic", f"{runs} differ: the later one {shortfall}.", output=launch.output)
        if found := reference.first_difference(launch.ranks, 0):
            step, differences = reference.steps[found[0]], found[1]
            summary = f"{runs} differ at step {step}, so a resume can't be judged."
            reasons = causes.of_nondeterminism(reference, differences)
            raise Report("not deterministic", summary, step, differences, reasons)

    def _kill_and_restart(self, reference: Reference) -> None:
        steps = reference.steps
        first, second = kill_points(len(steps))
        launch = self._launch_fresh(
            f"saving step {steps[first - 1]}, and killing the job a step later", len(steps), first
        )
        self._check_repeats(reference, launch, first + 1, "a run that saves and one that does not")
        launch = self._restart(reference, launch, second)
        self._restart(reference, launch, None)

    def _restart(self, reference: Reference, killed: Trace, save_after: int | None) -> Trace:
        steps, saved = reference.steps, killed.first.saved_step
        if saved is None or saved not in steps[:-1] or saved in self._resumed_from:
            summary = f"no save could be made in time within {len(steps)} steps. Raise --steps."
            raise Report("not drilled", summary)
        start, doing = steps.index(saved) + 1, f"restarting from step {saved}"
        if self._erases_node:  # the last node, then the first
            node = list(killed.ranks.values())[0 if self._erased else -1].node
            self._launcher.erase(node)
            self._erased.append(node)
            doing += f" with the folder of {node} erased"
        end = len(steps)
        if save_after is not None:
            save_after = max(save_after - start, 1)
            end = min(start + save_after + 1, end)
            doing += f", saving step {steps[start + save_after - 1]}, and killing the job a step later"
        self._say(doing)
        launch = self._launcher.launch(len(steps) - start, save_after)
        self._check_resumed(launch, killed, saved)
        self._resumed_from.append(saved)
        if not launch.failure:
            first_kill, done = kill_points(len(steps))[0] + 1, start + len(launch.first.steps)
            self._file_notes = [*self._launcher.outputs.notes(len(steps), first_kill, done, launch.first.uses_comb)]
        ranks = {number: rank for number, rank in launch.ranks.items() if number in reference.ranks}
        found = reference.first_difference(ranks, start)
        self._compared.update(steps[start : found[0] + 1 if found else start + len(launch.first.steps)])
        if found:
            step, differences = steps[found[0]], found[1]
            summary = f"after a restart from step {saved}, step {step} differs from the run with no kill."
            reasons = causes.of_divergence(reference, ranks, start, differences)
            if launch.first.uses_comb and all(each.kind == "unknown" for each in reasons):
                reasons = [_unprotected_input(each.path) for each in differences[:1]]
            raise Report("diverged", summary, step, differences, reasons)
        if problem := launch.failure or _shortfall(reference, launch, end - start):
            summary = f"after a restart from step {saved}, the script {problem}."
            raise Report("diverged", summary, output=launch.output)
        self._check_untracked(causes.lost_variables(reference, ranks, start), saved, steps[start])
        self._restarts += ranks.values()
        return launch

    def _check_resumed(self, launch: Trace, killed: Trace, saved: int) -> None:
        after = f"after a kill with step {saved} saved" + (f" and {self._erased[-1]} erased" if self._erased else "")
        text = "no other node and no archive has what the erased node held. Set redundancy= or archive=."
        unprotected = Cause("redundancy", "redundancy", text)
        if not launch.ranks:
            summary = launch.refusal or f"{after}, the script {launch.failure or 'ended with no further step'}."
            is_lost = self._erased and any("UnrecoverableError" in line for line in launch.output)
            raise Report("not resumed", summary, causes=[unprotected] if is_lost else [], output=launch.output)
        for number, rank in launch.ranks.items():
            if rank.restored is not None and rank.restored.step == saved:
                continue
            before = killed.ranks.get(number, rank).directory
            if rank.directory != before:
                text = f"the run's folder was {before}, and then {rank.directory}. Use the same one at every start."
                cause = Cause("directory", "directory", text)
            elif not rank.has_called_resume:
                text = "resume() was not called. Call it at every start, whether or not the folder exists."
                cause = Cause("loop", "resume()", text)
            elif self._erased:
                cause = unprotected
            else:
                text = (
                    "resume() names a step or a tag, or the checkpoint was marked bad. Drill it with a plain resume()."
                )
                cause = Cause("loop", "resume()", text)
            how = "started afresh" if rank.restored is None else f"resumed from step {rank.restored.step}"
            raise Report("not resumed", f"{after}, the script {how}.", causes=[cause])

    def _check_untracked(self, lost_variables: list[causes.LostVariable], saved: int, step: int) -> None:
        differences, reasons = causes.of_lost_state(lost_variables)
        if differences:
            summary = (
                f"after a restart from step {saved}, state that is not in the checkpoint differs from step {step} on."
            )
            note = "the tracked state is still the same. If these do not matter, pass their names to --ignore."
            raise Report("diverged", summary, step, differences, reasons, [note])
        self._lost_values += [name for name in causes.lost_values(lost_variables) if name not in self._lost_values]

    def _exact(self, reference: Reference) -> Report:
        paths = reference.paths()
        if not any(reference.moves(path) for path in paths if not is_under(path, GLOBALS)):
            lost = f" Not tracked: {some(self._lost_values)}." if self._lost_values else ""
            summary = "nothing that is tracked and not ignored changes from step to step, so there is nothing to prove."
            return Report("not drilled", summary + lost)
        ranks = f" on {self._rank_count} ranks" if self._rank_count > 1 else ""
        erased = f", with {' and '.join(self._erased)} erased in turn" if self._erased else ""
        first, second = self._resumed_from
        summary = (
            f"after restarts from steps {first} and {second}{erased}, all {len(paths)} values{ranks} were "
            f"bit-identical at each of {len(self._compared)} steps."
        )
        note = (
            f"a restart loses {some(self._lost_values)}. That changed nothing tracked in these steps; "
            "track whatever steers the run later."
        )
        unreached = find_unreached(reference.ranks, self._restarts, first, self._steps)
        return Report("exact", summary, notes=[note] if self._lost_values else [], unreached=unreached)


def _unprotected_input(buffer: str) -> Cause:
    """All that can be said of a compiled program, whose variables the drill can't see."""
    text = (
        f"{buffer} depends on something that is not protected, or is set again after COMB_Recover. Buffers count from "
        "0, in the order of the COMB_Protect calls. Protect all that carries over from one checkpoint to the next."
    )
    return Cause("unknown", buffer, text)


def _interrupt_on_signals(cleanup: ExitStack) -> None:
    """Clean up after SIGTERM and SIGHUP as after Ctrl-C, unless they are ignored, as under nohup."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
            cleanup.callback(signal.signal, number, signal.SIG_DFL)


def _shortfall(reference: Reference, launch: Trace, count: int) -> str | None:
    """What a launch that should have ended `count` steps left undone."""
    if launch.ranks.keys() != reference.ranks.keys():
        return f"ended steps on {len(launch.ranks)} ranks, not on the same {len(reference.ranks)}"
    done = min(len(rank.steps) for rank in launch.ranks.values())
    return f"ended after {done} steps, not {count}" if done < count else None
