"""A disk that knows what has been synced, and so what a power cut may take."""

import errno
import os

FOLDER = "folder"


def fail(number, path):
    raise OSError(number, os.strerror(number), path)


def _overwritten(data, offset, part):
    return data[:offset].ljust(offset, b"\0") + part + data[offset + len(part) :]


class File:
    __slots__ = ("author", "data", "intended", "synced", "unsynced")

    def __init__(self, data=b"", author=None):
        self.data = self.synced = data
        self.intended = data  # what was written; `data` differs after damage
        self.unsynced = ()
        self.author = author  # (job number, node)

    @property
    def is_intact(self):
        return self.data == self.intended

    def write(self, offset, part):
        self.intended = self.data = _overwritten(self.data, offset, part)
        self.unsynced += ((offset, part),)

    def sync(self):
        self.synced, self.unsynced = self.data, ()

    def damage(self, data):
        self.data = data
        self.sync()

    def cut_power(self, random, share):
        data = self.synced
        for offset, part in self.unsynced:
            if random.random() < share:
                data = _overwritten(data, offset, part if share == 1 else part[: random.randint(0, 2 * len(part))])
        self.damage(data.ljust(len(self.data), b"\0") if random.random() < 0.5 else data)

    def copy(self):
        twin = File(self.data, self.author)
        twin.synced, twin.intended, twin.unsynced = self.synced, self.intended, self.unsynced
        return twin


class Disk:
    def __init__(self, name, root, is_in_ram=False):
        self.name, self.root, self.is_in_ram = name, root, is_in_ram
        self.folders = {"/": {}}
        self._durable = {}
        # For each folder, its changes since it was synced. A change maps names to entries, or to None.
        self._unsynced = {}

    def entries(self, folder):
        found = self.folders.get(folder)
        return fail(errno.ENOENT, folder) if found is None else found

    def locate(self, path):
        folder, _, name = path.rpartition("/")
        return folder or "/", name, self.entries(folder or "/").get(name)

    def change(self, folder, change):
        _apply(self.folders[folder], change)
        self._unsynced.setdefault(folder, []).append(change)

    def sync(self, folder):
        entries = self.entries(folder)
        if self._unsynced.pop(folder, None):
            self._durable[folder] = dict(entries)

    def cut_power(self, random, share):
        """Each unsynced change, whatever its order, survives with probability `share`."""
        if self.is_in_ram:  # it loses nothing, or else all, as a lost node does
            return
        for folder, changes in self._unsynced.items():
            for change in changes:
                if random.random() < share:
                    _apply(self._durable.setdefault(folder, {}), change)
        self.folders, waiting = {}, ["/"]
        while waiting:
            folder = waiting.pop()
            self.folders[folder] = dict(self._durable.get(folder, {}))
            for name, entry in self.folders[folder].items():
                if entry is FOLDER:
                    waiting.append(f"{folder.rstrip('/')}/{name}")
                elif entry.unsynced:
                    entry.cut_power(random, share)
        self._durable, self._unsynced = {folder: dict(each) for folder, each in self.folders.items()}, {}

    def files(self):
        """The run's files, by their names in it."""
        start = len(self.root) + 1
        return {
            f"{folder}/{name}"[start:]: entry
            for folder, entries in self.folders.items()
            for name, entry in entries.items()
            if entry is not FOLDER
        }

    def used_bytes(self):
        return sum(len(each.data) for files in self.folders.values() for each in files.values() if each is not FOLDER)

    def sizes(self):
        """What a listing of each folder shows."""
        return {
            folder: {name: None if each is FOLDER else len(each.data) for name, each in entries.items()}
            for folder, entries in self.folders.items()
        }

    def set(self, name, file):
        """Put a file in, or with None take it away, from outside and for good."""
        folder, name, _ = self.locate(f"{self.root}/{name}")
        for entries in (self.folders[folder], self._durable.setdefault(folder, {})):
            _apply(entries, {name: file})
        for change in self._unsynced.get(folder, ()):
            change.pop(name, None)

    def copy(self):
        twins = {None: None, FOLDER: FOLDER}

        def copied(entries):
            return {
                name: twins[each] if each in twins else twins.setdefault(each, each.copy())
                for name, each in entries.items()
            }

        twin = Disk(self.name, self.root, self.is_in_ram)
        twin.folders = {folder: copied(each) for folder, each in self.folders.items()}
        twin._durable = {folder: copied(each) for folder, each in self._durable.items()}
        twin._unsynced = {folder: [*map(copied, changes)] for folder, changes in self._unsynced.items()}
        return twin


def _apply(entries, change):
    for name, entry in change.items():
        if entry is None:
            entries.pop(name, None)
        else:
            entries[name] = entry
