"""What is known of a run in one place: its checkpoints, its notes, and where each file is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from relume._engine.catalog.chains import Chains
from relume._format import delta, names
from relume._format.container import DataFile
from relume._format.notes import IdSet, Notes
from relume._format.record import Record
from relume._format.redundancy import RedundancySet
from relume._redundancy.stripes import can_rebuild

Damaged = Collection[tuple[int, str]]
"""The volume and name of copies that are known to be damaged."""


class StoredFile(NamedTuple):
    """One copy of a file, as it lies on one volume."""

    volume: int
    name: str
    """As stored, so with a partner copy's suffix."""
    size_bytes: int


@dataclass
class Catalog:
    """The records, notes and files of one place, as the ranks see them together. All ranks hold the same one."""

    run: str | None = None
    noted_run: str | None = None
    """The run in the newest note, even if that is of a start that has committed nothing."""
    records: dict[str, Record] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Checkpoints that were committed, or may have been, and have no sound record, with the reason."""
    notes: Notes = field(default_factory=Notes)
    note_names: set[str] = field(default_factory=set)
    """The note files already taken into account."""
    is_noted_twice: bool = True
    """False where a note is damaged, or its write has failed, so that the next must not lean on it."""
    maps: dict[str, dict[str, list[RedundancySet]]] = field(default_factory=dict)
    """By checkpoint, and then by name."""
    inventory: dict[str, list[StoredFile]] = field(default_factory=dict)
    """Where each data or parity file is. A file that a complete chain of deltas makes up counts as being there."""
    chains: dict[int, Chains] = field(default_factory=dict)
    """By volume, for those that have deltas."""
    sound_documents: dict[int, set[str]] = field(default_factory=dict)
    """By volume, as scanned."""
    unread_note: str = ""
    """The newest note that an I/O error has hidden. It stays for a later start, as only it may tell of a deletion."""
    damaged_documents: dict[tuple[int, str], str] = field(default_factory=dict)
    attempt: int = 0
    """The highest attempt number seen."""
    claim: str = ""
    """The latest claim seen."""
    stale: str | None = None
    """Why the listings are known to be out of date."""
    is_changing: bool = False
    """Whether files came or went during every look, so that what seems to be missing may not be."""
    lost_notes: str | None = None
    """Why tags and marks may have been forgotten."""
    _by_file: dict[str, dict[str, RedundancySet]] = field(default_factory=dict)

    @property
    def has_trace(self) -> bool:
        """Whether anything suggests that there has been a commit."""
        return bool(self.records or self.unreadable or self.notes.committed.runs or self.stale or self.lost_notes)

    def knows(self, checkpoint: str) -> bool:
        return checkpoint in self.records or checkpoint in self.unreadable or checkpoint in self.notes.deleted

    def add(self, *records: Record) -> None:
        """Take in committed checkpoints, with the notes that their records imply."""
        ordered = sorted(records, key=lambda record: record.id)
        self.notes |= Notes(
            committed=IdSet.of(record.id for record in ordered),
            tags={record.tag: ((record.id, 0), record.id) for record in ordered if record.tag},
            abandoned=max(((each.id, each.abandoned) for each in ordered if each.abandoned), default=("", ())),
        )
        for record in ordered:
            self.records[record.id] = record
            self.unreadable.pop(record.id, None)

    def forget(self, checkpoints: Collection[str]) -> set[str]:
        """Count `checkpoints` as deleted. Returns those in whose folders that may have made leftovers."""
        self.notes |= Notes(deleted=IdSet.of(checkpoints))
        used: set[str] = set()
        for checkpoint in checkpoints:
            self.unreadable.pop(checkpoint, None)
            if record := self.records.pop(checkpoint, None):
                used.update(files := [file.name for file in record.files])
                used.update(link for each in self.chains.values() for file in files for link in each.links(file))
            for present in self.sound_documents.values():
                present.difference_update([names.record(checkpoint), *self.maps.get(checkpoint, ())])
            used.update(redundancy_set.name for redundancy_set in self.sets(checkpoint))
            self.drop_maps(checkpoint)
        return {*checkpoints, *filter(None, map(names.checkpoint_of, used))}

    def absorb(self, notes: Notes) -> set[str]:
        """Take in what someone else has noted. Returns what `forget` does for the deletions in it."""
        self.notes |= notes
        return self.forget([each for each in (*self.records, *self.unreadable) if each in self.notes.deleted])

    def applicable(self, notes: Notes) -> Notes:
        """What holds here of another place's `notes`. A tag ahead of its checkpoint would lose the old one."""
        tags = {tag: said for tag, said in notes.tags.items() if not said[1] or said[1] in self.records}
        is_rolled_back = notes.abandoned[0] <= max(self.records, default="")
        return replace(notes.portable, tags=tags, abandoned=notes.abandoned if is_rolled_back else ("", ()))

    def merge(self, fresh: Catalog) -> None:
        """Add what a later scan has found. What it has missed is still counted on."""
        self.note_names |= fresh.note_names
        self.add(*(record for record in fresh.records.values() if record.id not in self.notes.deleted))
        self.unreadable |= {each: why for each, why in fresh.unreadable.items() if each not in self.records}
        for maps in fresh.maps.values():
            for name, sets in maps.items():
                self.add_map(name, sets)
        for copies in fresh.inventory.values():
            for copy in copies:
                self.add_copy(copy)
        self.sound_documents = fresh.sound_documents
        for volume, chains in fresh.chains.items():
            self.chains.setdefault(volume, chains).add(chains.sizes)
        self.absorb(fresh.notes)

    def copies(self, name: str) -> list[StoredFile]:
        return self.inventory.get(name, [])

    def volumes_with(self, stored: str) -> list[int]:
        """Those that have a file under that very name."""
        return [copy.volume for copy in self.copies(names.original(stored)) if copy.name == stored]

    def volumes_with_sound(self, stored: str, size_bytes: int, damaged: Damaged) -> set[int]:
        """Those where it also has the right size, and no known damage."""
        copies = self.copies(names.original(stored))
        return {each.volume for each in copies if each[1:] == (stored, size_bytes) and each[:2] not in damaged}

    def add_copy(self, copy: StoredFile) -> None:
        copies = self.inventory.setdefault(names.original(copy.name), [copy])
        if copies == [copy]:  # as for nearly every file of every save
            return
        copies[:] = sorted(
            [*(each for each in copies if each[:2] != copy[:2]), copy],
            key=lambda each: (each.name, each.volume),
        )

    def add_chained(self, records: Collection[Record]) -> None:
        """Count those of their files as present that a complete chain of deltas makes up."""
        for volume, chains in self.chains.items():
            for file in {file for record in records for file in record.files if file.name in chains.deltas}:
                first, *others = chains.links(file.name)
                if others and others[-1] in chains.sizes and chains.sizes[first] >= delta.tail_bytes(file.body_bytes):
                    self.add_copy(StoredFile(volume, file.name, file.size_bytes))

    def add_map(self, name: str, sets: Iterable[RedundancySet]) -> None:
        maps = self.maps.setdefault(names.checkpoint_of(name) or "", {})
        maps[name] = list(dict.fromkeys([*maps.get(name, ()), *sets]))
        for redundancy_set in maps[name]:
            for file in redundancy_set.file_names:
                self._by_file.setdefault(file, {})[name + redundancy_set.name] = redundancy_set

    def drop_maps(self, checkpoint: str) -> None:
        for name, sets in self.maps.pop(checkpoint, {}).items():
            for redundancy_set in sets:
                for file in redundancy_set.file_names:
                    self._by_file.get(file, {}).pop(name + redundancy_set.name, None)
                    if not self._by_file.get(file):
                        self._by_file.pop(file, None)

    def sets(self, checkpoint: str) -> list[RedundancySet]:
        """Those in a checkpoint's own maps, the newest map first."""
        return [each for _, listed in sorted(self.maps.get(checkpoint, {}).items())[::-1] for each in listed]

    def sets_with(self, file: str) -> Iterator[RedundancySet]:
        """Those that hold a file, the newest first."""
        seen = set()
        for redundancy_set in reversed(self._by_file.get(file, {}).values()):
            if redundancy_set.name not in seen:
                seen.add(redundancy_set.name)
                yield redundancy_set

    def missing(self, record: Record) -> list[DataFile]:
        """The files of `record` that are gone, and that redundancy can't bring back."""
        return [
            file
            for file in record.files
            if not self.copies(file.name)
            and not any(
                can_rebuild(each, each.position_of(file.name), lambda name: bool(self.copies(name)))
                for each in self.sets_with(file.name)
            )
        ]
