"""One contract, for a POSIX folder and for a real S3 server."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from relume._storage import Folder, UnreachableError, aligned_buffer, open_storage
from relume._storage.system import System


class Plain(System):
    """No direct I/O, no fallocate, no locks, and reads and writes that stop short."""

    def open_direct(self, path, flags):
        return None

    def allocate(self, descriptor, size_bytes):
        pass

    def read(self, descriptor, offset, out):
        return super().read(descriptor, offset, out[:100_001])

    def write(self, descriptor, offset, data):
        return super().write(descriptor, offset, data[:100_001])


class Fussy(System):
    """Opens files for direct I/O, and then refuses every transfer."""

    def open_direct(self, path, flags):
        self.direct = self.open(path, flags)
        return self.direct

    def close(self, descriptor):
        self.direct = None if descriptor == getattr(self, "direct", None) else getattr(self, "direct", None)
        super().close(descriptor)

    def _check(self, descriptor):
        if descriptor == getattr(self, "direct", None):
            raise OSError(errno.EINVAL, "Invalid argument")

    def read(self, descriptor, offset, out):
        self._check(descriptor)
        return super().read(descriptor, offset, out)

    def write(self, descriptor, offset, data):
        self._check(descriptor)
        return super().write(descriptor, offset, data)


@pytest.fixture(params=[System, Plain, Fussy, pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    if request.param == "s3":
        return open_storage(request.getfixturevalue("s3").url)
    return Folder(tmp_path / "not" / "yet", request.param())


def chunks(data):
    """From one reused buffer, as the engine gives them."""
    buffer = aligned_buffer(4 << 20)
    for start in range(0, len(data), len(buffer)):
        part = data[start : start + len(buffer)]
        buffer[: len(part)] = part
        yield buffer[: len(part)]


def test_absent_things(storage):
    assert storage.list("data") == {}
    storage.delete("data/none")
    with pytest.raises(FileNotFoundError):
        storage.read("data/none", 0, 10)


def test_ranges_end_where_the_file_does(storage):
    storage.put("a/file", b"old")
    storage.put("a/file", b"0123456789")
    storage.put("a/empty", b"")
    ranges = [(0, 1000), (3, 4), (8, 5), (10, 5), (50, 5), (2, 0)]
    assert [storage.read("a/file", *each).tobytes() for each in ranges] == [
        b"0123456789",
        b"3456",
        b"89",
        b"",
        b"",
        b"",
    ]
    assert storage.read("a/empty", 0, 10).tobytes() == b""


def test_a_file_of_many_parts(storage):
    data = np.random.default_rng(0).integers(0, 256, 27_000_001, "u1")
    storage.store("data/big", len(data), chunks(data))
    scratch = aligned_buffer((4 << 20) + 8192)
    for offset in (0, 12_345, 8 << 20, 24_000_000):
        assert np.array_equal(storage.read("data/big", offset, 4 << 20, scratch), data[offset : offset + (4 << 20)])
    assert storage.list("data") == {"data/big": len(data)}


@pytest.mark.parametrize("size_bytes", [1000, 30_000_000])
def test_a_write_that_breaks_off_leaves_nothing(storage, size_bytes):
    def broken():
        yield from chunks(np.zeros(size_bytes * 2 // 3, "u1"))
        raise KeyError("broke off")

    with pytest.raises(KeyError, match="broke off"):
        storage.store("data/half", size_bytes, broken())
    assert storage.list("data") == {}


def test_listing_descends_only_where_asked(storage):
    for name in ("data/top", "data/yes/a", "data/yes/deeper/b", "data/no/c", "database/d"):
        storage.put(name, b"12")
    assert storage.list("data", "yes".__eq__) == {"data/top": 2, "data/yes/a": 2}
    storage.delete("data/yes/")
    storage.delete("data/top")
    assert storage.list("data") == {} and storage.list("data/yes") == {"data/yes/a": 2}


@pytest.mark.slow
def test_a_listing_of_over_a_thousand(storage, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    expected = {f"commits/{number:04}": 1 for number in range(1050)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: storage.put(name, b"x"), expected))
    assert storage.list("commits") == expected


@pytest.mark.slow
def test_an_absent_bucket_or_server_is_not_an_empty_one(s3):
    with pytest.raises(UnreachableError, match="there is no such bucket"):
        open_storage("s3://no-such-bucket/run").list("commits")
    storage = open_storage(s3.url, timeout_s=2)
    s3.stop()
    for call in (lambda: storage.list("commits"), lambda: storage.read("a", 0, 1), lambda: storage.put("a", b"")):
        with pytest.raises(UnreachableError):
            call()


def test_a_line_of_the_log_is_whole_after_a_short_write(tmp_path):
    Folder(tmp_path, Plain()).append("log", b"x" * 250_000, 1 << 20)
    assert (tmp_path / "log").stat().st_size == 250_000


def test_only_a_range_that_is_all_in_the_page_cache_is_read_from_there(tmp_path):
    data = os.urandom(1 << 20)
    (tmp_path / "file").write_bytes(data)
    os.truncate(tmp_path / "file", 64 << 20)  # a hole is in no cache
    folder, scratch = Folder(tmp_path), aligned_buffer(2 << 20)
    assert folder.read_cached("file", 0, 1 << 20, scratch).tobytes() == data
    assert len(folder.read_cached("file", 60 << 20, 1 << 20, scratch)) == 0
