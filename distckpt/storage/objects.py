"""Object stores: keys in a bucket, which appear whole or not at all.

Requests name the bucket and key directly. That leaves fsspec no listing to cache and no name to
take for a pattern, and keeps the status that tells a missing file from a missing bucket.
"""

import math
import os
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from distckpt.errors import CheckpointPathError, StorageError
from distckpt.storage import eventloop, transfers
from distckpt.storage.base import Content, FileInfo, Listing, MissingFileError, Reader, Span, StorageFullError
from distckpt.storage.buffers import Bytes, allocate
from distckpt.storage.remote import RemoteStorage
from distckpt.storage.retry import FaultError, Kind, checked
from distckpt.storage.transfers import Budget, RangeReader, Window

T = TypeVar("T")

PAGE_KEYS = 1000
EMPTY_ANSWER = Kind.PASSING, "the server's answer is empty"

_SHARED_BYTES = 64 << 20
_MOST_PARTS = 10_000
_CLIENT_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")


class Page(NamedTuple):
    objects: dict[str, FileInfo]
    prefixes: list[str]
    next: str | None


class Part(NamedTuple):
    number: int
    offset: int
    data: memoryview
    last: bool


class UploadLostError(StorageError):
    """The server no longer knows an upload, so the file has to be sent again from its start."""


class ObjectStorage(RemoteStorage):
    parallel_files = 4
    parallel_parts = 1
    has_directories = False
    keys_per_delete = 1000

    _lists_ghosts = False
    """Whether the server goes on listing folders that hold nothing, as MinIO does for old versions."""

    def __init__(self, protocol: str, path: str, options: Mapping[str, Any]) -> None:
        names = [name for name in path.split("/") if name]
        super().__init__(protocol, "/".join(names), options)
        if names and self._shown.split("/")[2] != names[0]:
            raise CheckpointPathError(
                f"the URL holds credentials. Use {self._shown}, and pass them in storage_options."
            )
        if not names or not {".", ".."}.isdisjoint(names):
            raise CheckpointPathError(
                f"{self._shown} needs a bucket, and no '.' or '..'. Use a URL such as {protocol}://bucket/runs."
            )
        self._bucket, self._names = self._split(names)
        self._budget = Budget(_SHARED_BYTES)
        settings = sorted(item for item in os.environ.items() if item[0].startswith(_CLIENT_SETTINGS))
        self._client_id = repr((type(self), self._options, settings))

    def _split(self, names: list[str]) -> tuple[str, list[str]]:
        """The bucket, and the folders in it."""
        return names[0], names[1:]

    @abstractmethod
    def _connect(self) -> Any:
        """A new asynchronous fsspec file system."""

    @abstractmethod
    async def _list(self, prefix: str, deep: bool, count: int, page: str | None) -> Page: ...

    @abstractmethod
    async def _get(self, key: str, start: int, end: int) -> Bytes:
        """Fewer bytes, or none, if the object ends sooner."""

    @abstractmethod
    async def _put(self, key: str, data: memoryview) -> None: ...

    @abstractmethod
    async def _delete(self, key: str) -> None: ...

    @abstractmethod
    async def _delete_batch(self, keys: list[str]) -> Collection[str]:
        """Return the keys that the server says are gone."""

    @abstractmethod
    async def _begin_upload(self, key: str) -> str: ...

    @abstractmethod
    async def _put_part(self, key: str, upload: str, part: Part) -> Any:
        """Return the receipt that `_complete_upload` needs."""

    @abstractmethod
    async def _complete_upload(self, key: str, upload: str, receipts: list[Any]) -> None: ...

    @abstractmethod
    async def _abort_upload(self, key: str, upload: str) -> None: ...

    @abstractmethod
    def _copy(self, source: str, path: str) -> None:
        """Copy server-side, from inside `_retry`."""

    def _client(self) -> Any:
        """Only on the loop's thread. Clients are slow to make, so storages with equal settings share one."""
        clients = eventloop.this_loop().clients
        if (client := clients.get(self._client_id)) is None:
            client = clients[self._client_id] = self._connect()
        return client

    async def _with_login(self, request: Callable[[], Awaitable[T]]) -> T:
        """A client holds on to the credentials that it first found, so one that is refused is dropped."""
        client, clients = self._client(), eventloop.this_loop().clients
        try:
            return await request()
        except Exception as error:
            if clients.get(self._client_id) is client and self._judge(error).kind is Kind.LOGIN:
                del clients[self._client_id]
            raise

    def _failure(self, verb: str, url: str, error: Exception) -> Exception:
        if verb == "reach":  # the user may now log in, and must not be given the same client again
            eventloop.this_loop().clients.pop(self._client_id, None)
        return super()._failure(verb, url, error)

    def _deadline(self) -> float:
        """Seconds to wait for one answer."""
        if self.timeout is None:
            return math.inf
        return self._patience() / (4 if self._has_just_given_up() else 1)

    def _key(self, path: str) -> str:
        return "/".join([*self._names, checked(path)] if path else self._names)

    def _prefix(self, path: str) -> str:
        return f"{self._key(path)}/".lstrip("/")

    def _ask(self, verb: str, path: str, request: Callable[..., Awaitable[T]], *args: Any) -> T:
        return Request(self, verb, path, request, *args).result()

    def _pages(self, path: str, deep: bool) -> Iterator[Page]:
        token = None
        while True:
            page = self._ask("list", path, self._list, self._prefix(path), deep, PAGE_KEYS, token)
            self.on_progress()
            yield page
            if not (token := page.next):
                return

    def blocking_file(self) -> str | None:
        if self.exists():
            return None
        # Credentials are often limited to the directory itself: what we may not see is not in our way.
        with suppress(StorageError):
            for depth in range(len(self._names), 0, -1):
                key = "/".join(self._names[:depth])
                if self._holds_anything(f"{key}/"):
                    break
                with suppress(MissingFileError):
                    self._ask("read", "", self._get, key, 0, 1)
                    return self._shown.rsplit("/", len(self._names) - depth)[0]
        return None

    def exists(self) -> bool:
        return self._holds_anything(self._prefix("")) or not self._names

    def _holds_anything(self, prefix: str) -> bool:
        # A page may be empty and not the last, as where pruning has left many delete markers.
        token = None
        while True:
            page = self._ask("reach", "", self._list, prefix, False, PAGE_KEYS if token else 1, token)
            if page.objects or page.prefixes:
                return True
            if not (token := page.next):
                return False

    def listing(self, path: str = "") -> Listing:
        found, skip = Listing([], []), len(self._prefix(path))
        for page in self._pages(path, deep=self._lists_ghosts):
            for key in (*page.prefixes, *page.objects):
                name, slash, _ = key[skip:].partition("/")
                if name:
                    (found.directories if slash else found.files).append(name)
        return Listing(list(dict.fromkeys(found.directories)), found.files)

    def walk(self, path: str) -> dict[str, FileInfo]:
        skip = len(self._prefix(path))
        pages = self._pages(path, deep=True)
        return {key[skip:]: info for page in pages for key, info in page.objects.items() if key[-1] != "/"}

    def size(self, path: str) -> int | None:
        key, token = self._key(path), None
        while True:  # of the keys that start with it, it comes first
            page = self._ask("reach", path, self._list, key, True, PAGE_KEYS if token else 1, token)
            if page.objects or not (token := page.next):
                return page.objects[key].size if key in page.objects else None

    def make_directory(self, path: str) -> None:
        checked(path)

    def write(self, path: str, content: Content, size: int) -> None:
        self.publish(path, content, size)
        self.on_progress()

    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        key, length = self._key(path), size

        def attempt() -> None:
            parts = _parts(self._buffers(content, size), length)
            waiting = [next(parts)]
            if waiting[0].last:
                self._progress()
                self._ask("write", path, self._put, key, waiting[0].data)
                return

            def requests(upload: str) -> Iterator[tuple[Callable[[], Awaitable[Any]], int]]:
                nonlocal length
                while part := waiting.pop() if waiting else next(parts, None):
                    if part.last:  # a retry can then use equal parts, which R2 insists on
                        length = part.offset + len(part.data)
                    yield partial(self._put_part, key, upload, part), len(part.data)

            self._upload(path, requests)

        self._retry("write", path, attempt)

    def _upload(
        self, path: str, requests: Callable[[str], Iterable[tuple[Callable[[], Awaitable[Any]], int]]]
    ) -> None:
        """Make an object from parts, each a request and the bytes that it holds. Runs inside `_retry`."""
        key = self._key(path)
        upload = self._ask("write", path, self._begin_upload, key)
        try:
            with closing(Window[Any](self._budget, self.parallel_parts)) as window:
                starts = (
                    (partial(Request, self, "write", path, send), size) for send, size in requests(upload)
                )
                receipts = window.run(starts, self._progress)
            self._ask("write", path, self._complete_upload, key, upload, receipts)
        except BaseException as error:
            with suppress(Exception):  # if this fails too, `remove_directory` or the server's expiry will do
                abort = eventloop.submit(partial(self._abort_upload, key, upload))
                eventloop.wait(abort, 1 if self._has_just_given_up() else 10)
            if isinstance(error, UploadLostError):
                raise FaultError(Kind.PASSING, "the server lost the upload") from None
            raise

    def duplicate(self, source: str, path: str) -> bool:
        def attempt() -> bool:
            try:
                self._copy(source, path)
            except StorageFullError:
                raise
            except StorageError:
                return False
            return True

        return self._run("write", path, attempt)

    def read(self, path: str, limit: int) -> bytes:
        data = self._ask("read", path, self._get, self._key(path), 0, max(limit, 1))
        self.on_progress()
        return bytes(data[:limit])

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        fetch = partial(Request, self, "read", path, self._get, self._key(path))
        return closing(RangeReader(self, path, spans, fetch, self._budget))

    def remove(self, paths: Sequence[str]) -> None:
        left = {self._key(path): path for path in paths}
        if len(keys := list(left)) > 1:
            batches = [
                keys[at : at + self.keys_per_delete] for at in range(0, len(keys), self.keys_per_delete)
            ]
            for gone in self._remove_each(self._try_batch, [(left[batch[0]], batch) for batch in batches]):
                for key in gone:
                    left.pop(key, None)
        self._remove_each(self._delete, [(path, key) for key, path in left.items()])

    def _remove_each(self, request: Callable[[Any], Awaitable[T]], targets: list[tuple[str, Any]]) -> list[T]:
        with closing(Window[T](self._budget)) as window:
            starts = (partial(Request, self, "remove", path, request, target) for path, target in targets)
            return window.run(((start, 0) for start in starts), self.on_progress)

    async def _try_batch(self, keys: list[str]) -> Collection[str]:
        """Not every server takes batches. What is left goes key by key, which also gives each its error."""
        try:
            return await self._delete_batch(keys)
        except Exception as error:
            if self._judge(error).pause is not None:  # more requests would only make that worse
                raise
            return ()

    def remove_directory(self, path: str) -> None:
        # In a versioned bucket, deleting what is not there would add a delete marker.
        if self._is_listed(path):
            self._remove_folders(path)

    def _is_listed(self, path: str) -> bool:
        parent, _, name = checked(path).rpartition("/")
        return not path or name in self.listing(parent).directories

    def _remove_folders(self, path: str) -> bool:
        """Remove the placeholders that consoles and mounts leave, and the real directories of some servers.

        Returns whether no file lies below `path`.
        """
        found = self.listing(path)
        below = [
            name not in (".", "..") and self._remove_folders(f"{path}/{name}".lstrip("/"))
            for name in found.directories
        ]
        if (empty := not found.files and all(below)) and self._prefix(path):
            self._ask("remove", path, self._delete, self._prefix(path))
            if path and not self._lists_ghosts and self._is_listed(path):
                self._lists_ghosts = True  # or each save would sweep again all that was ever pruned
        return empty

    def unlink_if_link(self, path: str) -> bool:
        checked(path)
        return False


class Request(Generic[T]):
    """Under way from its creation. Whoever waits for it does the retrying."""

    def __init__(
        self, storage: ObjectStorage, verb: str, path: str, request: Callable[..., Awaitable[T]], *args: Any
    ) -> None:
        self._retry = partial(storage._retry, verb, path)
        self._request = partial(storage._with_login, partial(request, *args))
        self._deadline = storage._deadline()
        self._future: Future[T] | None = eventloop.submit(self._request)

    def result(self) -> T:
        result: T = self._retry(self._attempt)
        return result

    def _attempt(self) -> T:
        self._future = self._future or eventloop.submit(self._request)
        try:
            return eventloop.wait(self._future, self._deadline)
        finally:
            self.cancel()

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()
            self._future = None


def _parts(buffers: Iterable[memoryview], size: int | None) -> Iterator[Part]:
    """Cut a stream into parts. The last is known as such only once the stream has ended well."""
    number, offset, filled, part = 1, 0, 0, allocate(_part_bytes(1, size), (size or 0) > 1 << 20)
    for buffer in buffers:
        while buffer:
            if filled == len(part):
                yield Part(number, offset, part, last=False)
                number, offset, filled = number + 1, offset + filled, 0
                part = allocate(_part_bytes(number, size))
            count = min(len(buffer), len(part) - filled)
            part[filled : filled + count] = buffer[:count]
            buffer, filled = buffer[count:], filled + count
    yield Part(number, offset, part[:filled], last=True)


def _part_bytes(number: int, size: int | None) -> int:
    """The usual size, or a multiple of it where the file would otherwise need too many parts."""
    if size is None:
        return transfers.PART_BYTES << max(0, number - _MOST_PARTS // 2 + 499) // 500
    return transfers.PART_BYTES * (size // (transfers.PART_BYTES * _MOST_PARTS) + 1)
