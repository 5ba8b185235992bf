"""Where things lie in a run. A file that matches none of these patterns is not ours."""

from __future__ import annotations

import re

from relume.errors import CheckpointError

COMMITS, DATA, NOTES, ATTEMPTS = "commits", "data", "notes", "attempts"
JOURNAL = "journal"
LOCK = "relume.lock"
EVENTS = "relume-events.jsonl"
LEDGER = "relume-ledger.jsonl"
OUTPUTS = "relume-outputs.json"
MAIN = "main"
MAX_ATTEMPTS = 999_999

_TOKEN = "[0-9a-f]{16}"
_ID = rf"[0-9]{{6}}-[0-9]{{10}}-{_TOKEN}"
_LABEL = "main|frozen|large[0-9]"
_DATA_FILE = rf"data/({_ID})/rank([0-9]{{5,7}})-({_LABEL})\.safetensors"
_PARITY_SET = rf"data/{_ID}/parity-{_ID}-[0-9]{{1,9}}"

ID = re.compile(_ID)
TOKEN = re.compile(_TOKEN)
ATTEMPT = re.compile(rf"[0-9]{{6}}-{_TOKEN}")
RECORD = re.compile(rf"commits/({_ID})\.json")
NOTE = re.compile(rf"notes/([0-9]{{12}})-{_TOKEN}\.json")
CLAIM = re.compile(rf"attempts/([0-9]{{6}})-{_TOKEN}")
PROBE = re.compile(rf"attempts/probe-({_TOKEN})-([0-9]+)")
SPARE = re.compile("attempts/spare-[0-9a-f]{16}")
DATA_FILE = re.compile(_DATA_FILE)
DELTA = re.compile(rf"{_DATA_FILE}\.delta-{_ID}")
PARITY_SET = re.compile(_PARITY_SET)
REDUNDANCY_MAP = re.compile(rf"data/({_ID})/guard-{_ID}\.json")
STORED = re.compile(rf"(?P<original>{_DATA_FILE}|{_PARITY_SET}-[0-9]{{1,4}}\.bin)(\.copy[0-9]{{1,2}})?")
PAGE = re.compile(rf"journal/({_ID})-[0-9]{{8}}\.log")
_TEMPORARY = re.compile(r"(.*)\.[0-9a-f]{8}\.tmp")
_FOLDER = re.compile(rf"data/({_ID})/.*")


def checkpoint_id(attempt: int, sequence: int, token: str) -> str:
    """Fixed widths make text order the order of commits: attempt, then sequence, then token."""
    if attempt > MAX_ATTEMPTS:  # a longer id would not be known as ours, and its checkpoint never found
        raise CheckpointError(
            f"this run has reached its limit of {MAX_ATTEMPTS} starts. Continue it in a new folder, with init_from=."
        )
    return f"{attempt:06}-{sequence:010}-{token}"


def split_id(checkpoint: str) -> tuple[str, int]:
    """The attempt (number and token) that made a checkpoint, and its sequence number there."""
    attempt, sequence, token = checkpoint.split("-")
    return f"{attempt}-{token}", int(sequence)


def join_id(attempt: str, sequence: int) -> str:
    """The reverse of `split_id`."""
    return checkpoint_id(int(attempt[:6]), sequence, attempt[7:])


def claim(attempt: int, token: str) -> str:
    """The file by which a start takes over a place. The later start has the later name."""
    return f"{ATTEMPTS}/{split_id(checkpoint_id(attempt, 0, token))[0]}"


def spare(token: str) -> str:
    """The name of a file that is kept only for its pages."""
    return f"{ATTEMPTS}/spare-{token}"


def page(leg: str, number: int) -> str:
    """The name of a part of the run's history."""
    return f"{JOURNAL}/{leg}-{number:08}.log"


def fingerprints(rank: int) -> str:
    """The name of the file with a rank's latest steps."""
    return f"{JOURNAL}/rank{rank:05}.log"


def is_journal(name: str) -> bool:
    return bool(PAGE.fullmatch(name) or re.fullmatch(r"journal/rank[0-9]{5,7}\.log(\.1)?", name))


def record(checkpoint: str) -> str:
    """The name of a checkpoint's record."""
    return f"{COMMITS}/{checkpoint}.json"


def folder(checkpoint: str) -> str:
    """The name of a checkpoint's folder."""
    return f"{DATA}/{checkpoint}"


def data_file(checkpoint: str, rank: int, label: str) -> str:
    """The name of one of a rank's data files."""
    return f"{folder(checkpoint)}/rank{rank:05}-{label}.safetensors"


def redundancy_map(checkpoint: str, writer: str) -> str:
    """A checkpoint's map, as the save or rebuild with the id `writer` has made it."""
    return f"{folder(checkpoint)}/guard-{writer}.json"


def parity_prefix(checkpoint: str, writer: str) -> str:
    """What the names of that map's new redundancy sets start with."""
    return f"{folder(checkpoint)}/parity-{writer}"


def parity(redundancy_set: str, position: int) -> str:
    """The name of the parity that a position of that set computes."""
    return f"{redundancy_set}-{position}.bin"


def label(name: str) -> str:
    """Which of a rank's files it is, such as "main" or "frozen"."""
    return name.rpartition("-")[2].partition(".")[0]


def kind(stored: str) -> str:
    """What a data file's name has in common with that rank's file of the same label in any checkpoint."""
    return original(stored).rpartition("/")[2]


def copy(name: str, number: int) -> str:
    """The name of a partner's copy; number 0 is the file itself."""
    return f"{name}.copy{number}" if number else name


def delta(name: str, base: str) -> str:
    """The name under which a data file is stored as its differences from the file `base`."""
    return f"{name}.delta-{checkpoint_of(base)}"


def base_of(delta: str) -> str:
    """The data file that a delta builds on. It has the same rank and label, in an earlier checkpoint."""
    name, _, checkpoint = delta.rpartition("/")[2].partition(".delta-")
    return f"{folder(checkpoint)}/{name}"


def original(stored: str) -> str:
    """The name of the file that a copy or a delta is of."""
    return stored.partition(".copy")[0].partition(".delta-")[0]


def checkpoint_of(name: str) -> str | None:
    """The checkpoint in whose folder a file lies."""
    match = _FOLDER.fullmatch(name)
    return match[1] if match else None


def is_temporary(name: str) -> bool:
    """Whether it is a file of ours that was never finished, or that served one start alone."""
    if match := _TEMPORARY.fullmatch(name):
        return any(
            pattern.fullmatch(match[1]) for pattern in (STORED, DELTA, REDUNDANCY_MAP, RECORD, NOTE, CLAIM, PAGE)
        )
    return bool(PROBE.fullmatch(name) or SPARE.fullmatch(name))
