"""What stays the same through a run's life, and what one job in it is to do and to suffer."""

import re
from dataclasses import dataclass

TIMEOUT_S = 2.0
MOMENT_S = 0.1  # time passes only when no thread can move, so in a moment all others get as far as they can
KILL, POWER_CUT, FULL_DISK, IO_ERROR = "kill", "power cut", "full disk", "I/O error"
RANK_DEATH, EXCHANGE_DEATH = "rank dies at a system call", "rank dies mid-exchange"
STALL, NO_ROOM = "stalled call", "disk full at the start"
CTRL_C, SECOND_CTRL_C = "first Ctrl-C", "second Ctrl-C"
THREAD_EXIT, CALLBACK_EXIT = "interrupt on a background thread", "interrupt from a callback"
RAW_INTERRUPTS = (SECOND_CTRL_C, THREAD_EXIT, CALLBACK_EXIT)
INTERRUPTS = (CTRL_C, *RAW_INTERRUPTS)
SECOND_JOB, PRUNE, TAG, MARK = "second job", "prune", "tag from outside", "mark from outside"
REMOVED_LOCK, GRANTING_LOCKS, LOCAL_LOCKS = "removed lock", "locks that grant everything", "locks local to a node"
NEEDS_SPACE = frozenset(("create", "write", "sync", "close", "make folder", "rename"))
CHANGES = frozenset(("create", "write", "rename", "unlink"))


@dataclass(frozen=True)
class Setup:
    nodes: int = 1
    ranks_per_node: int = 1
    redundancy: str = "auto"
    keep: int = 2
    is_shared: bool = False
    has_archive: bool = False
    has_deltas: bool = False  # in the archive, of a table of which each step changes a little
    has_frozen: bool = False
    has_replica: bool = False
    has_tag: bool = False  # which moves to steps 1, 4, 7 and so on
    has_best: bool = False
    keep_every: int | None = None
    is_in_ram: bool = False  # so that files are recycled
    staging: int | None = None

    def tag_of(self, step):
        return "kept" if self.has_tag and step % 3 == 1 else None

    def metrics_of(self, step):
        """In every five steps: a new best, one that would be a best but for that, and one with no loss."""
        loss = (4, 5, None, 3, 9)[step % 5]
        return {"loss": loss - 10 * (step // 5)} if self.has_best and loss else {}

    def is_milestone(self, step):
        return bool(self.keep_every) and step % self.keep_every == 0

    @property
    def ranks(self):
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Call:
    """A system call, named by what it is, so that other calls may come and go. The first that fits is meant."""

    kind: str  # a pattern for the whole word, such as "rename" or "sync folder|unlink"
    path: str  # a pattern to search for; a run's folder is /job, and its archive /vault
    rank: int | None = None
    after: "Call | None" = None  # which the same thread has made before
    skipped: int = 0  # how many such calls of that thread pass first; for a test that tries them all in turn

    def fits(self, rank, calls):
        """Whether the last of one thread's `calls`, each a kind and a path, is such a call."""
        return self._is_like(rank, *calls[-1]) and len(calls) - 1 in self._places(rank, calls)

    def _is_like(self, rank, kind, path):
        return self.rank in (None, rank) and re.fullmatch(self.kind, kind) and re.search(self.path, path)

    def _places(self, rank, calls):
        start = min(self.after._places(rank, calls), default=len(calls)) + 1 if self.after else 0
        return [at for at in range(start, len(calls)) if self._is_like(rank, *calls[at])][self.skipped :]


@dataclass(frozen=True)
class Plan:
    saves: int = 0
    fault: str | None = None
    # The call that the fault strikes. With no fault it waits a moment, so that an intruder can get ahead of it.
    # The campaigns give a number instead: that of the system call or wait, exchange or event.
    at: Call | int = 0
    seed: int = 0
    # How many calls an I/O error fails on its disk: in a row, or of those that fit a `Call`.
    burst: int = 1  # above 1, a second Ctrl-C comes twice
    is_short: bool = False  # reads and writes move only some of their bytes
    lagging_rank: int | None = None
    hides_record: bool = False  # every listing lacks the newest record
    is_stale: bool = False  # listings are those of some moment in the job before
    has_threads: bool = False
    slow_rank: int | None = None  # each of its threads starts a moment late
    wins_ties: bool | None = None  # whether its tokens sort last, and an intruder's first; None leaves it to chance
    pool_size: int = 0
    step_s: float = 0.0
    archive_call_s: float = 0.0
    calls: tuple = ("wait",)  # what ends the steps, in turn: "wait" and "save" are save(), "step" and "steps" are those
    rollback: tuple = ()  # ("step", 3) or ("tag", "best")
    marks: str | None = None  # marks the newest checkpoint bad, "first" or "last" thing
    reaction: str = "save"  # to an interrupt: "save" and close, "close", or "raise"
    reaction_s: float = 0.0  # how long the program takes to react
    is_late: bool = False  # an interrupt comes as a rename or unlink returns, and not before it
    room_bytes: int = 0  # on a disk that is full at the start
    intruder: str | None = None  # starts at `at`, or as the call stalls
    intruder_saves: int = 1
    intruder_stalls_at: Call | None = None
    locks: str | None = None  # how they fail

    def __repr__(self):
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if value != getattr(Plan, name))
        return f"Plan({', '.join(changed)})"

    @property
    def steps(self):
        """How many step numbers it may use up."""
        return self.saves + 2 * (self.fault in INTERRUPTS)
