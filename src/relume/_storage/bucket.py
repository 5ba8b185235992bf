"""A run in an object store, through obstore."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import numpy as np

from relume._storage.base import Bytes, Storage, UnreachableError
from relume._storage.lease import check_lease
from relume.errors import _missing_extra, _OptionError

try:
    import obstore
    import obstore.exceptions
    import obstore.store
except ImportError as error:
    raise _missing_extra("cloud", "A URL") from error

_SCHEMES = ("s3", "gs", "az")
_PART_BYTES = 8 << 20
_MAX_PARTS = 9000  # S3 allows 10,000


class Bucket(Storage):
    """A run's files under an s3://, gs:// or az:// URL."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.location = url.rstrip("/")
        if url.partition("://")[0] not in _SCHEMES:
            raise _OptionError(f"{url!r} is not a folder, or an s3://, gs:// or az:// URL")
        # Other ranks wait while one asks, so give up well within the timeout.
        patience = timedelta(seconds=min(timeout_s / 4, 60))
        try:
            self._store = obstore.store.from_url(
                self.location, retry_config={"max_retries": 6, "retry_timeout": patience}
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise _OptionError(f"cannot use {url}: {_cause(error)}") from error

    @contextmanager
    def _asking(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, obstore.exceptions.NotFoundError) as error:
            if "NoSuchBucket" in str(error):
                raise UnreachableError(f"{self.location}: {_cause(error)}") from error
            raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.location}/{name}") from error
        except obstore.exceptions.BaseError as error:
            raise UnreachableError(f"{self.location}: {_cause(error)}") from error

    def list(self, folder: str, descend: Callable[[str], object] | None = None) -> dict[str, int]:
        found = {}
        with self._asking(folder):
            for page in obstore.list(self._store, folder or None, chunk_size=1000):
                for item in page:
                    parts = item["path"][len(folder) :].lstrip("/").split("/")
                    if len(parts) == 1 or (len(parts) == 2 and descend is not None and descend(parts[0])):
                        found[item["path"]] = item["size"]
        return found

    def read(self, name: str, offset: int, size_bytes: int, scratch: Bytes | None = None) -> Bytes:
        with self._asking(name):
            try:
                data = obstore.get_range(self._store, name, start=offset, length=max(size_bytes, 1))
            except obstore.exceptions.GenericError as error:
                # A range that starts past the end is an error here, and empty in a file.
                if "416" not in str(error) or obstore.head(self._store, name)["size"] > offset:
                    raise
                return np.empty(0, np.uint8)
        return np.frombuffer(memoryview(data), np.uint8)[:size_bytes]

    def store(self, name: str, size_bytes: int, chunks: Iterable[Bytes]) -> None:
        part_bytes = max(_PART_BYTES, -(-size_bytes // _MAX_PARTS))
        copies = (chunk.tobytes() for chunk in chunks)  # obstore holds on to what it is given
        whole = b"".join(copies) if size_bytes <= part_bytes else None
        check_lease()
        with self._asking(name):
            if whole is not None:
                obstore.put(self._store, name, whole, use_multipart=False)
            else:
                obstore.put(self._store, name, copies, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, name: str) -> None:
        check_lease(deleting=name)
        if not name.endswith("/"):
            with suppress(FileNotFoundError), self._asking(name):
                obstore.delete(self._store, name)

    def sync(self, folder: str) -> None:
        """An object is durable when its upload returns."""


def _cause(error: BaseException) -> str:
    return "there is no such bucket" if "NoSuchBucket" in str(error) else str(error).partition("\n")[0][:400]
