import signal

import pytest

import relume
from tests.frameworks.warm import Warm, read_steps


def history_in(folder):
    return relume.history(next(folder.glob("**/journal")).parent)


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    warm = Warm(tmp_path_factory.mktemp("launches"))
    yield warm
    warm.close()


@pytest.fixture
def check_exact(launch, tmp_path):
    """Compares a run that is killed at each (step, last save) of `kills` with a whole one, which it returns."""

    def check(job, kills, ranks=1, **arguments):
        whole = launch(job, tmp_path / "whole", ranks, **arguments | {"options": {"every": None}}).finished
        steps = read_steps(tmp_path / "whole")
        saved, output = 0, ""
        for kill in kills:
            killed = launch(job, tmp_path / "cut", ranks, kill=kill, **arguments)
            assert killed.codes == [-signal.SIGKILL] * ranks, killed.output
            assert read_steps(tmp_path / "cut") == [step for step in steps if saved < step <= kill[0]]
            saved, output = kill[1], output + killed.output
        last = launch(job, tmp_path / "cut", ranks, **arguments)
        assert last.finished == whole
        output += last.output
        assert "diverged" not in output and "a restart would lose" not in output, output
        # Only a step that had ended between the save and the kill is in the journal.
        assert "verified the resume" in output or all(step - saved < 2 for step, saved in kills), output
        if any(tmp_path.glob("whole/**/commits")):  # some jobs make the whole run without Relume
            assert history_in(tmp_path / "cut") == history_in(tmp_path / "whole") != []
        assert read_steps(tmp_path / "cut") == [step for step in steps if saved < step]
        return whole

    return check
