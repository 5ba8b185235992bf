"""A job under a real launcher, and what its ranks report (see programs/rank.py)."""

import json
import queue
import re
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.support import processes

PATIENCE_S = 150
"""A job that gets nowhere for this long hangs."""

ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "",  # or every rank of every launch compiles Relume anew
    "HYDRA_IFACE": "lo",
    "UCX_TLS": "self,sm",
}
_REPORT = re.compile(r'@@(\{".*?\})@@')  # the quote tells a report from its source line in a traceback


def command(launcher, size, program, *arguments, options=()):
    """`program` is "module.function" in programs/, and gets the arguments as JSON values."""
    start = processes.mpiexec(size) if launcher == "mpiexec" else processes.torchrun(size, *options)
    return [*start, *module_arguments(program, *arguments)]


def module_arguments(program, *arguments):
    return ["-m", "tests.launch.programs.rank", program, json.dumps(arguments, default=str)]


class Job:
    """Ends with its `with` block, along with every process that it started."""

    def __init__(self, command, cwd=processes.ROOT, **environment):
        self.process = processes.start(command, cwd, **(ENVIRONMENT | environment))
        self.reports = []
        self.ranks = {}
        """Each rank's process, once it has said hello."""
        self._greeted = threading.Condition()
        self._lines = []
        self._news = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.append(line)
                reports = [json.loads(text) for text in _REPORT.findall(line)]
                for report in reports:
                    if report["kind"] == "hello":
                        with self._greeted, suppress(psutil.NoSuchProcess):
                            self.ranks[report["rank"]] = psutil.Process(report["pid"])
                            self._greeted.notify_all()
                    self.reports.append(report)
                for news in reports or [{"kind": "line", "text": line}]:
                    self._news.put(news)
        self._news.put(None)

    @property
    def output(self):
        return "".join(self._lines)

    def said(self, kind):
        """The reports of a kind so far, by rank and then by time."""
        return sorted((each for each in self.reports if each["kind"] == kind), key=lambda each: each["rank"])

    def expect(self, kind, count=1, text=""):
        """Wait for the next `count` reports of a kind, or for a "line" with `text`. Passes over all else."""
        found = []
        deadline_s = time.monotonic() + PATIENCE_S
        while len(found) < count:
            try:
                news = self._news.get(timeout=max(deadline_s - time.monotonic(), 0))
            except queue.Empty:
                raise AssertionError(f"the job hangs before {kind} {text}:\n{self.output[-8000:]}") from None
            assert news is not None, f"the job ended before {kind} {text}:\n{self.output[-8000:]}"
            if news["kind"] == kind and text in news.get("text", ""):
                found.append(news)
        return found

    def await_ranks(self, size):
        """A launcher may pass on one rank's later output before another's hello."""
        with self._greeted:
            assert self._greeted.wait_for(lambda: len(self.ranks) == size, PATIENCE_S), self.output[-8000:]

    def finish(self):
        """The launcher's exit code, once nothing holds the job's output open: no rank and no worker."""
        self._reader.join(PATIENCE_S)
        assert not self._reader.is_alive(), f"the job hangs:\n{self.output[-8000:]}"
        return self.process.wait(PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        processes.kill_tree(self.process)
        send(signal.SIGKILL, self.ranks.values())


def send(number, targets):
    for process in list(targets):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def first_to_end(*jobs):
    deadline_s = time.monotonic() + PATIENCE_S
    while not (ended := [each for each in jobs if each.process.poll() is not None]):
        assert time.monotonic() < deadline_s, "".join(each.output[-4000:] for each in jobs)
        time.sleep(0.05)
    ended[0].finish()
    return ended[0]


def run(command, cwd=processes.ROOT, code=0, **environment):
    """Run a job to its end, which must have that exit code; None allows any."""
    with Job(command, cwd, **environment) as job:
        returned = job.finish()
    assert code is None or returned == code, f"exit code {returned}:\n{job.output[-8000:]}"
    return job


def assert_passed(job, check, size):
    """For programs that make several checks in one launch."""
    passed = [each["rank"] for each in job.said("passed") if each["check"] == check]
    assert passed == list(range(size)), job.output[-8000:]
