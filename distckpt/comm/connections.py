"""A connection between two ranks: a gloo group of just those two, or else keys in the job's store.

A group for each pair that has data to move needs no other rank to set it up, and can fail alone. Each has
its own gloo device, because a device calls into freed memory if it outlives a failed attempt to connect.
"""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from distckpt.comm.store import FAREWELL_SECONDS, Mailboxes, Store, delete, peek, polls, put
from distckpt.errors import RankTimeoutError

logger = logging.getLogger("distckpt")

CONNECT_SECONDS = 5.0
"""Counted from when both ranks are known to be trying."""

_TRANSFER_SECONDS = 20.0
"""For bytes that are ready to flow. gloo does not end this wait if the connection breaks in their midst."""

_RETRY_SECONDS = 600.0
_LARGEST_MESSAGE = 64 << 10
_UNREAD = 32
"""More than a rank ever sends before the other reads."""

_FILES_PER_GROUP = 16
"""A group holds five descriptors, and most of the process's must stay free."""

_unreachable: dict[bytes, float] = {}
"""By host, until when gloo is not tried again."""

_groups: set[object] = set()


class Disconnected(Exception):
    pass


class Connection(Protocol):
    """Bytes arrive in order. One thread uses it, and any may close it."""

    def send(self, data: bytes | memoryview) -> None:
        """Start to send. `data` must stay as it is until `flush`."""

    def receive(self, into: memoryview) -> None:
        """Bytes of a known length, which the other rank has announced."""

    def send_message(self, message: bytes) -> None: ...

    def receive_message(self) -> bytes:
        """Waits until one comes or the connection is closed."""

    def flush(self, but: int) -> None:
        """Wait until all but the last few sends are through."""

    def close(self) -> None:
        """Once it returns, nothing more is written to the memory that `receive` was given."""


class StoreConnection:
    def __init__(self, boxes: Mailboxes, name: str, side: int) -> None:
        """The two ends have one `name`, and the sides 0 and 1."""
        self.boxes, self.side = boxes, side
        self._outgoing = (f"{name}/{side}/{number}" for number in count())
        self._incoming = (f"{name}/{1 - side}/{number}" for number in count())
        self._sent: deque[str] = deque(maxlen=_UNREAD)
        self.closed, self._writing = threading.Event(), threading.Lock()

    def send(self, data: bytes | memoryview) -> None:
        if self.closed.is_set():
            raise Disconnected
        self._sent.append(key := next(self._outgoing))
        value = b"".join([b"!", data])  # `peek` cannot tell every value from a missing one
        self.boxes.client.run(lambda store: put(store, {key: value}))

    send_message = send

    def receive(self, into: memoryview) -> None:
        data = self.receive_message()
        with self._writing:
            if self.closed.is_set():
                raise Disconnected
            into[:] = data

    def receive_message(self) -> bytes:
        return take(self.boxes, next(self._incoming), self.closed)[1:]

    def flush(self, but: int) -> None:
        pass

    def close(self) -> None:
        with self._writing:
            self.closed.set()

    def clean_up(self) -> None:
        """Remove what the other rank may never have read."""
        with suppress(RankTimeoutError):
            self.boxes.client.run(lambda store: delete(store, list(self._sent)), FAREWELL_SECONDS)


def take(boxes: Mailboxes, key: str, stop: threading.Event) -> bytes:
    """Wait for a key, and remove it."""

    def look(store: Store) -> bytes | None:
        if (value := peek(store, key)) is not None:
            store.delete_key(key)
        return value

    for _ in polls(boxes.size, sleep=stop.wait):
        if stop.is_set():
            break
        if (value := boxes.client.run(look)) is not None:
            return value
    raise Disconnected


class GlooConnection:
    def __init__(self, through: StoreConnection, same_host: bool) -> None:
        self._peer, timeout = 1 - through.side, through.boxes.timeout
        self._patience = timedelta(seconds=min(_TRANSFER_SECONDS, timeout / 2))
        self._sends: deque[Any] = deque()
        self._message = memoryview(bytearray(_LARGEST_MESSAGE))
        self._closing = threading.Lock()
        gloo: Any = getattr(dist, "ProcessGroupGloo", None)  # torch can be built without it
        rendezvous = _Rendezvous(through)
        try:
            options = gloo._Options()
            options._threads = 0  # they only run collectives
            options._timeout = timedelta(seconds=CONNECT_SECONDS)
            place = {"hostname": "127.0.0.1"} if same_host else _own_place(through.boxes.store)
            options._devices = [gloo.create_device(**place, lazy_init=False)]
            self._group = gloo(rendezvous, through.side, 2, options)
        finally:
            options = None  # and with it the device, if there is no group
            if not rendezvous.own:  # keep in step with the other end
                through.send(b"")
                through.receive_message()

    def send(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        writable = bytearray(view) if view.readonly else view  # torch warns of any other buffer
        self._sends.append(self._start("send", writable))

    def receive(self, into: memoryview) -> None:
        _wait(self._start("recv", into), self._patience)

    def send_message(self, message: bytes) -> None:
        if len(framed := len(message).to_bytes(4, "little") + message) > _LARGEST_MESSAGE:
            raise Disconnected  # the store takes it
        self.send(framed)

    def receive_message(self) -> bytes:
        _wait(self._start("recv", self._message), timedelta(days=365))
        return bytes(self._message[4 : 4 + int.from_bytes(self._message[:4], "little")])

    def flush(self, but: int) -> None:
        while len(self._sends) > but:
            _wait(self._sends.popleft(), self._patience)

    def close(self) -> None:
        """A wait that times out is the only thing that makes gloo close a socket and end the other waits."""
        with self._closing, suppress(Disconnected):
            _wait(self._start("recv", bytearray(1), tag=1), timedelta(milliseconds=1))

    def clean_up(self) -> None:
        """End gloo's thread."""
        self.close()
        with self._closing:
            group, self._group = self._group, None
        self._sends.clear()
        del group

    def _start(self, operation: str, memory: bytearray | memoryview, tag: int = 0) -> Any:
        with suppress(RuntimeError):
            if self._group is not None:
                tensor = torch.frombuffer(memory, dtype=torch.uint8)
                return getattr(self._group, operation)([tensor], self._peer, tag)
        raise Disconnected


def _wait(work: Any, patience: timedelta) -> None:
    with suppress(RuntimeError):
        work.wait(patience)
        return
    del work  # or a traceback would keep the group's sockets and thread
    raise Disconnected


class _Rendezvous(dist.Store):  # type: ignore[name-defined,misc]
    """The store in which gloo exchanges the two addresses."""

    def __init__(self, through: StoreConnection) -> None:
        super().__init__()
        self._through = through
        self.own: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self.own[key] = value
        self._through.send(value)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        """`get` does."""

    def get(self, key: str) -> bytes:
        if address := self.own.get(key) or self._through.receive_message():
            return address
        raise OSError("the other rank has no address for it")


@contextmanager
def fastest(through: StoreConnection, peer: int, try_gloo: bool = True) -> Iterator[Connection]:
    """Both ends enter this. Both get a gloo connection, or else both go on with the store."""
    gloo = None
    try:
        _groups.add(through)
        through.send(own := _host())
        host = through.receive_message()
        room = len(_groups) * _FILES_PER_GROUP <= os.sysconf("SC_OPEN_MAX") % (1 << 62)  # -1 is no limit
        if _agreed(through, try_gloo and room and time.monotonic() > _unreachable.get(host, 0)):
            problem = "it failed at the other end"
            try:
                gloo = GlooConnection(through, same_host=host == own)
            except (RuntimeError, OSError, ValueError, AttributeError) as error:
                problem = str(error).partition("\n")[0]
            if _agreed(through, gloo is not None):
                assert gloo is not None
                yield gloo
                return
            _give_up_on(host, through.boxes.rank, peer, problem)
        _groups.discard(through)
        yield through
    finally:
        _groups.discard(through)
        if gloo is not None:
            gloo.clean_up()
        through.clean_up()


def _agreed(through: StoreConnection, willing: bool) -> bool:
    through.send(bytes([willing]))
    return through.receive_message() == bytes([True]) and willing


def _give_up_on(host: bytes, rank: int, peer: int, problem: str) -> None:
    until = time.monotonic() + _RETRY_SECONDS
    if _unreachable.setdefault(host, until) is until:  # the first of several threads
        logger.warning(
            "rank %d could not connect to rank %d with gloo (%s), so their data goes through the job's "
            "store, which is slower. Set GLOO_SOCKET_IFNAME to a network interface on which the nodes reach "
            "each other.",
            rank,
            peer,
            problem,
        )
    _unreachable[host] = until


def _host() -> bytes:
    """Equal for ranks that share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes() + os.readlink(b"/proc/self/ns/net")
    except OSError:
        return os.fsencode(socket.gethostname())


def _own_place(store: Any) -> dict[str, str]:
    """Where to listen for other hosts. The route to the store is known to work, and the host name is not."""
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return {"interface": interfaces.split(",")[0]}
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    for name in filter(None, [getattr(store, "host", None), socket.gethostname()]):
        with suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(target)  # sends nothing
                address = route.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return {"hostname": address}
    raise OSError("this host's name leads to no address but loopback")
