"""One rank's system calls. Each call is a point at which the job may be stopped or failed."""

import errno
import os
import weakref

import numpy as np
from greenlet import getcurrent

from relume._storage.system import System
from tests.simulator.disk import FOLDER, File, fail
from tests.simulator.plans import GRANTING_LOCKS, LOCAL_LOCKS

_CURRENT = "current"


class SimulatedSystem(System):
    reserve_bytes = 16

    def __init__(self, job, rank, disk):
        self._job, self._rank, self._disk = job, rank, disk
        self._author = job.number, job.nodes[rank]
        self._process = job.processes[rank]
        self._stale = job.stale.get(disk)
        self._mappings = []  # of [file, a weak reference to its memory, what that held when last looked at]

    def _enter(self, call, path):
        for mapping in self._mappings:
            file, memory, before = mapping[0], mapping[1](), mapping[2]
            if memory is not None and (now := memory.tobytes()) != before:
                self._job.overwrites(self._disk, file)
                file.write(0, now[: len(file.data)])
                mapping[2] = now
        self._job.operation(self._rank, self._disk, call, path)

    def _change(self, folder, change):
        self._disk.change(folder, change)
        if self._stale is not None:  # a client drops what it has cached of a folder that it changes
            self._stale[folder] = _CURRENT

    def _part(self, size_bytes):
        job = self._job
        return job.random.randint(1, size_bytes - 1) if job.plan.is_short and size_bytes > 1 else size_bytes

    def _is_unseen(self, entry):
        """What other nodes wrote in this job and the last has not reached a lagging rank."""
        if self._job.plan.lagging_rank != self._rank or type(entry) is not File or self._disk.name == "archive":
            return False
        return entry.author and entry.author[0] >= self._job.number - 1 and entry.author[1] != self._author[1]

    def token(self):
        return f"{self._job.random.getrandbits(32):08x}"

    def open(self, path, flags):
        self._enter("create" if flags & os.O_CREAT else "open", path)
        folder, name, file = self._disk.locate(path)
        if file is FOLDER:
            fail(errno.EISDIR, path)
        if flags & os.O_CREAT and file is None:
            file = File(author=self._author)
            self._change(folder, {name: file})
        elif flags & os.O_EXCL:
            fail(errno.EEXIST, path)
        elif file is None or (not flags & os.O_CREAT and name != "relume.lock" and self._is_unseen(file)):
            fail(errno.ENOENT, path)
        self._process.descriptors += 1
        descriptor = [file, path, flags]
        if self._disk.is_in_ram:
            self._job.openers.append((file, self._process, lambda: len(descriptor) == 3))
        return descriptor

    def is_in_ram(self, path):
        return self._disk.is_in_ram

    def is_cached(self, descriptor, offset, size_bytes):
        return False

    def is_sole_user(self, descriptor):
        self._enter("lease", descriptor[1])
        file = descriptor[0]
        users = sum(each is file and not process.is_gone and is_open() for each, process, is_open in self._job.openers)
        return users == 1 and sum(each is file for each in self._disk.files().values()) == 1

    def map(self, descriptor, size_bytes):
        file, path, _ = descriptor
        self._enter("map", path)
        self._job.take_room(self._disk, "write", path, size_bytes - len(file.data))
        file.intended = file.data = file.data.ljust(size_bytes, b"\0")
        memory = np.frombuffer(file.data[:size_bytes], np.uint8).copy()
        reference = weakref.ref(memory)
        self._mappings.append([file, reference, memory.tobytes()])
        self._job.openers.append((file, self._process, lambda: reference() is not None))
        return memory

    def link(self, source, target):
        self._enter("link", target)
        if (file := self._disk.locate(source)[2]) is None:
            fail(errno.ENOENT, source)
        folder, name, _ = self._disk.locate(target)
        self._change(folder, {name: file})

    def open_direct(self, path, flags):
        return None

    def allocate(self, descriptor, size_bytes):
        pass

    def unlock(self, descriptor):
        if (key := self._lock_key(descriptor)) in self._job.locks and self._job.locks[key][0] is descriptor:
            del self._job.locks[key]

    def close(self, descriptor):
        self._process.descriptors -= 1
        self.unlock(descriptor)
        descriptor.append("closed")
        if descriptor[2]:  # NFS reports failed writes here
            self._enter("close", descriptor[1])

    def lock(self, descriptor):
        locks, key = self._job.locks, self._lock_key(descriptor)
        if key not in locks or locks[key][0] is not descriptor:  # so calls keep their numbers however locks fail
            self._enter("lock", descriptor[1])
        if key not in locks or locks[key][1].is_gone:
            locks[key] = descriptor, self._process
        return locks[key][0] is descriptor or self._job.plan.locks == GRANTING_LOCKS

    def _lock_key(self, descriptor):
        return descriptor[0], self._job.plan.locks == LOCAL_LOCKS and self._author[1]

    def start_heartbeat(self, path):
        return lambda: None

    def heartbeat(self, path):
        return object()  # here no lock outlasts its holder

    def lock_scope(self, descriptor):
        return self._author[1]

    def truncate(self, descriptor, size_bytes):
        self._enter("truncate", descriptor[1])
        descriptor[0].intended = descriptor[0].data = descriptor[0].data[:size_bytes]

    def size(self, descriptor):
        return len(descriptor[0].data)

    def read(self, descriptor, offset, out):
        self._enter("read", descriptor[1])
        data = descriptor[0].data[offset : offset + self._part(len(out))]
        out.data[: len(data)] = data
        return len(data)

    def write(self, descriptor, offset, data):
        file, path, *_ = descriptor
        self._enter("write", path)
        part = data.tobytes()[: self._part(len(data))]
        self._job.take_room(self._disk, "write", path, offset + len(part) - len(file.data))
        if self._disk.is_in_ram:
            self._job.overwrites(self._disk, file)
        file.write(offset, part)
        for mapping in self._mappings:
            if mapping[0] is file and (memory := mapping[1]()) is not None:
                memory[offset : offset + len(part)] = np.frombuffer(part, np.uint8)[: max(len(memory) - offset, 0)]
                mapping[2] = memory.tobytes()
        return len(part)

    def sync_file(self, descriptor):
        self._enter("sync", descriptor[1])
        descriptor[0].sync()

    def sync_folder(self, path):
        self._enter("sync folder", path)
        self._disk.sync(path)

    def rename(self, source, target):
        self._enter("rename", target)
        folder, name, file = self._disk.locate(source)
        target_folder, target_name, replaced = self._disk.locate(target)
        if file is None:
            fail(errno.ENOENT, source)
        if target_folder == folder:
            self._change(folder, {name: None, target_name: file})
        elif self._disk.is_in_ram:
            self._change(folder, {name: None})
            self._change(target_folder, {target_name: file})
        else:  # no sync of one folder would make it durable
            fail(errno.EXDEV, target)
        self._job.published(target[len(self._disk.root) + 1 :], file, replaced)
        getcurrent().check()

    def unlink(self, path):
        self._enter("unlink", path)
        folder, name, file = self._disk.locate(path)
        if type(file) is not File:
            fail(errno.EISDIR if file else errno.ENOENT, path)
        self._change(folder, {name: None})
        if folder.endswith("/commits"):
            self._job.pruned.add(name.removesuffix(".json"))
        getcurrent().check()

    def make_folder(self, path):
        self._enter("make folder", path)
        folder, name, entry = self._disk.locate(path)
        if entry is not None:
            fail(errno.EEXIST, path)
        self._change(folder, {name: FOLDER})
        self._disk.folders[path] = {}

    def remove_folder(self, path):
        self._enter("remove folder", path)
        if self._disk.entries(path):
            fail(errno.ENOTEMPTY, path)
        folder, name, _ = self._disk.locate(path)
        self._change(folder, {name: None})
        del self._disk.folders[path]

    def touch_folder(self, path):
        """Listings here stay out of date whatever is done."""

    def scan(self, path):
        self._enter("scan", path)
        if self._stale is not None and self._stale.get(path) is not _CURRENT:
            return dict(self._stale[path]) if path in self._stale else fail(errno.ENOENT, path)
        entries = self._disk.entries(path)
        found = {
            name: None if each is FOLDER else len(each.data)
            for name, each in entries.items()
            if not self._is_unseen(each)
        }
        if self._job.plan.hides_record and path.endswith("/commits") and found:
            del found[max(found)]
        return found
