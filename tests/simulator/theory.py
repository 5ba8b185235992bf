"""What can be recovered from some disks, by counting. It shares no code with the engine.

The disks know which files still hold what was written, so no checksum is needed here.
"""

import json
import re
from functools import lru_cache

_KINDS = {
    "temporary": r".*\.tmp|attempts/(?:probe|spare)-.*",
    "record": r"commits/\d.*\.json",
    "note": r"notes/\d.*\.json",
    "guard": r"data/.*/guard-.*\.json",
    "partner copy": r"data/.*\.copy\d+",
    "parity": r"data/.*/parity-.*\.bin",
    "delta": r"data/.*\.delta-.*",
    "data": r"data/.*-main\.safetensors",
    "shared data": r"data/.*/rank.*\.safetensors",
    "claim": r"attempts/\d.*",
    "lock": r"relume\.lock",
    "log": r"relume-events.*",
    "ledger": r"relume-ledger.*",
}
_KIND = re.compile("|".join(f"({pattern})" for pattern in _KINDS.values()))
_LOGGED_SAVE = re.compile(rb'^{"event": "save"[^{\n]*}$', re.MULTILINE)
parsed = lru_cache(maxsize=1024)(json.loads)


@lru_cache(maxsize=4096)
def kind_of(name):
    match = _KIND.fullmatch(name)
    return list(_KINDS)[match.lastindex - 1] if match else "foreign"


def shape_of(redundancy):
    """A scheme's width in nodes, and how many of them it may lose."""
    numbers = {
        name: [*map(int, counts.split("+"))] for name, counts in re.findall(r"(\w+):(\d+(?:\+\d+)?)", redundancy)
    }
    copies = numbers.get("partner", [1])[0]
    members, parity = (sum(numbers["rs"]), numbers["rs"][1]) if "rs" in numbers else (numbers.get("xor", [1])[0], 0)
    parity += "xor" in numbers
    return copies * members, 1 if redundancy == "auto" else copies * (parity + 1) - 1


class Place:
    """The sound files of some disks, taken together. `unreadable` has disks and names to leave out."""

    def __init__(self, listings, unreadable=()):
        self.sound, self.records, self.notes, self.communities = set(), {}, [], []
        self.has_trace = False
        self.present, self.deltas = {name for files in listings.values() for name in files}, {}
        kinds, recorded = set(), set()
        for disk, files in listings.items():
            for name, (data, is_intact) in files.items():
                kind = kind_of(name)
                if kind == "record":
                    recorded.add(name.removeprefix("commits/").removesuffix(".json"))
                if kind == "delta":
                    self.deltas[name.partition(".delta-")[0]] = name
                kinds.add(kind)
                if not is_intact or kind == "temporary" or (disk, name) in unreadable:
                    continue
                self.sound.add(name.partition(".copy")[0])
                if kind == "record":
                    self.records[parsed(data)["id"]] = parsed(data)
                elif kind == "note":
                    self.notes.append(parsed(data))
                elif kind == "guard":
                    self.communities += parsed(data)["communities"]
                elif kind == "log":
                    self.has_trace |= bool(_LOGGED_SAVE.search(data))
        witnesses = [*self.kept().values(), *(note for note in self.notes if note["committed"])]
        self.runs = {each["run"] for each in witnesses}
        # A record that lands after its files were swept, and noted as deleted, was never a commit.
        self.has_trace |= not all(map(self.is_deleted, recorded))
        # A start writes a note before any data.
        self.has_trace |= bool(witnesses) or ("data" in kinds and "note" not in kinds)

    def is_deleted(self, checkpoint):
        return self.is_noted("deleted", checkpoint)

    def is_noted(self, heading, checkpoint):
        attempt, sequence, token = checkpoint.split("-")
        ranges = (each for note in self.notes for each in note.get(heading, {}).get(f"{attempt}-{token}", ()))
        return any(first <= int(sequence) <= last for first, last in ranges)

    def kept(self):
        return {checkpoint: each for checkpoint, each in self.records.items() if not self.is_deleted(checkpoint)}

    def is_whole(self, record):
        return all(self.can_give(name) for name in files_of(record))

    def chain(self, name, is_delta=False):
        """The deltas that lead to a file, and the whole one that they start from. `is_delta` ignores its own."""
        if (name in self.present and not is_delta) or name not in self.deltas:
            return [name]
        base = self.deltas[name].partition(".delta-")[2]
        return [self.deltas[name], *self.chain(f"data/{base}/{name.rpartition('/')[2]}")]

    def can_give(self, name):
        """Some copy or its chain is sound, or no more of the file's parity set is hurt than the set has parity."""
        if self.sound.issuperset(self.chain(name)):
            return True
        for title, (copies, _, parity), _, files in self.communities:
            for position in (at for at, file in enumerate(files) if file and file[0] == name):
                hurt = sum(
                    f"{title}-{at}.bin" not in self.sound or bool(files[at] and files[at][0] not in self.sound)
                    for at in range(position % copies, len(files), copies)
                )
                if hurt <= parity:
                    return True
        return False


def listing(disk):
    return {name: (file.data, file.is_intact) for name, file in disk.files().items()}


def files_of(record):
    return [file[0] for files in record["ranks"] for file in files]


def covers(ranges, checkpoint):
    return any(after < checkpoint <= last for after, last in ranges)


class Run:
    """What a folder and its archive say between them. Of two things said, the later holds."""

    def __init__(self, local, archive=None):
        self.local, self.archive = local, archive or Place({})
        self.records = dict(sorted((self.archive.kept() | local.kept()).items()))
        notes = [*local.notes, *self.archive.notes]
        tags = [(each["tag"], [[at, 0], at]) for at, each in self.records.items() if each["tag"]]
        tags += [said for note in notes for said in note["tags"].items()]
        self.tags = {tag: said[1] for tag, said in sorted(tags)}
        marks = [said for note in local.notes for said in note["marks"].items()]
        marks += [said for note in self.archive.notes for said in note["marks"].items() if said[1][1] != "damaged"]
        self.marks = {at: said[1] for at, said in dict(sorted(marks)).items() if said[1] != "sound"}
        rollbacks = [[at, each["abandoned"]] for at, each in self.records.items() if "abandoned" in each]
        self.abandoned = max([["", []], *rollbacks, *(note["abandoned"] for note in notes if "abandoned" in note)])[1]

    def is_passed_over(self, checkpoint):
        return self.marks.get(checkpoint) == "bad" or covers(self.abandoned, checkpoint)

    def line(self):
        """The checkpoints that count towards `keep`, oldest first."""
        return [at for at in self.records if at not in self.marks and not covers(self.abandoned, at)]

    def best(self):
        losses = [(self.records[at]["metrics"].get("loss"), at) for at in self.line()]
        return min((each for each in losses if each[0] is not None), default=(0, ""))[1]

    def special(self):
        milestones = [at for at, record in self.records.items() if record["milestone"]]
        return ({*self.tags.values(), self.best(), *milestones} & self.records.keys()) - self.marks.keys()

    def is_whole(self, checkpoint):
        return all(
            self.archive.can_give(name) or self.local.can_give(name) for name in files_of(self.records[checkpoint])
        )

    def newest_recoverable(self):
        return next((at for at in reversed(self.records) if not self.is_passed_over(at) and self.is_whole(at)), "")
