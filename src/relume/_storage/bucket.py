"""A run in an object store, through obstore."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np

from relume._storage.base import Bytes, Storage, UnreachableError, check_cancelled
from relume._storage.credentials import BY_SCHEME
from relume._text import without_secrets
from relume.errors import CheckpointError, _missing_extra, _OptionError

try:
    import obstore
    import obstore.exceptions
    import obstore.store
except ImportError as error:
    raise _missing_extra("cloud", "A URL") from error

_CLIENT_SETTINGS = re.compile(
    r"ALLOW_(HTTP|INVALID_CERTIFICATES)|(CONNECT_|POOL_IDLE_|READ_)?TIMEOUT|DEFAULT_CONTENT_TYPE|HTTP[12]_ONLY"
    r"|HTTP2_KEEP_ALIVE_(INTERVAL|TIMEOUT|WHILE_IDLE)|POOL_MAX_IDLE_PER_HOST|PROXY_(URL|CA_CERTIFICATE|EXCLUDES)"
    r"|RANDOMIZE_ADDRESSES|USER_AGENT"
)
_NO_BUCKET = "there is no such bucket"
_PART_BYTES = 8 << 20
_MAX_PARTS = 9000  # S3 allows 10,000
_SMALL_BYTES = 64 << 10
_users: set[int] = set()
"""The process that has started obstore's threads, if any has."""


class Bucket(Storage):
    """A run's files under an s3://, gs:// or az:// URL."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.location = url.rstrip("/")
        if (scheme := url.partition("://")[0]) not in BY_SCHEME:
            raise _OptionError(f"{url!r} is not a folder, or an s3://, gs:// or az:// URL")
        # Other ranks wait while one asks, so give up well within the timeout.
        patience, whole = timedelta(seconds=min(timeout_s / 4, 60)), timedelta(seconds=timeout_s)
        try:
            self._credentials = BY_SCHEME[scheme]()
            self._store = self._open(patience, {"timeout": whole, "read_timeout": patience})
            self._upload_store = self._open(patience, {"timeout": whole})  # an upload reads nothing until its end
        except CheckpointError:
            raise
        except Exception as error:  # each cloud's library has errors of its own
            raise _OptionError(
                f"cannot use {self.location}: {_cause(error)}. Check the URL, and the {BY_SCHEME[scheme].prefix}_* "
                "environment variables."
            ) from error

    def _open(self, patience: timedelta, limits: Any) -> Any:
        backoff = {"init_backoff": patience / 600, "max_backoff": patience / 20}  # obstore panics unless it can grow
        retries: Any = {"max_retries": 1000, "retry_timeout": patience, "backoff": backoff}
        credentials: Any = self._credentials
        if credentials.config.get("endpoint", "").startswith("http://"):
            limits["allow_http"] = True
        # Once it is given any client option, obstore no longer takes the others from the environment.
        for variable, value in os.environ.items():
            start, _, setting = variable.partition("_")
            if start == credentials.prefix and _CLIENT_SETTINGS.fullmatch(setting):
                limits[setting.lower()] = value
        options = credentials.config | ({"credential_provider": credentials} if credentials.is_needed else {})
        return obstore.store.from_url(self.location, retry_config=retries, client_options=limits, **options)

    @contextmanager
    def _asking(self, name: str) -> Iterator[None]:
        if _users - {os.getpid()}:  # a request would wait for ever for threads that were not forked
            raise UnreachableError(
                f"{self.location} can't be used in a process that was forked after its parent had used a bucket. "
                'Start this process with multiprocessing.get_context("spawn").'
            )
        _users.add(os.getpid())
        try:
            self._credentials.check()
        except CheckpointError:
            raise
        except Exception as error:
            self._credentials.forget()
            advice = self._credentials.advice
            raise UnreachableError(f"found no credentials for {self.location}: {_cause(error)}. {advice}.") from error
        try:
            yield
        except (FileNotFoundError, obstore.exceptions.NotFoundError) as error:
            if (cause := _cause(error)) == _NO_BUCKET:
                raise UnreachableError(f"{self.location}: {cause}") from error
            raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.location}/{name}") from error
        except obstore.exceptions.BaseError as error:
            self._credentials.forget()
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

    def store(self, name: str, size_bytes: int, chunks: Iterable[Bytes], *, may_be_less: bool = False) -> None:
        part_bytes = max(_PART_BYTES, -(-size_bytes // _MAX_PARTS))
        copies = (chunk.tobytes() for chunk in chunks)  # obstore holds on to what it is given
        whole = b"".join(copies) if size_bytes <= part_bytes else None
        check_cancelled()
        with self._asking(name):
            if whole is not None:
                store = self._store if size_bytes <= _SMALL_BYTES else self._upload_store
                obstore.put(store, name, whole, use_multipart=False)
            else:
                obstore.put(self._upload_store, name, copies, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, name: str) -> None:
        check_cancelled(deleting=name)
        if not name.endswith("/"):
            with suppress(FileNotFoundError), self._asking(name):
                obstore.delete(self._store, name)

    def sync(self, folder: str) -> None:
        """An object is durable when its upload returns."""


def _cause(error: BaseException) -> str:
    """What to say of a library's error. That error and those behind it are cut down too, since tracebacks show them."""
    is_absent = "NoSuchBucket" in str(error)
    if error.__cause__:  # not its context, which may be the program's own error
        _cause(error.__cause__)
    text = without_secrets(str(error).partition("\n")[0])[:400].rstrip(".")
    error.args = (text,)
    return _NO_BUCKET if is_absent else text
