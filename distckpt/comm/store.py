"""The job's c10d store: a client on which nothing waits without a deadline, and the keys that we keep there.

Each rank has one note, which it alone writes, and one reply, which rank 0 writes. Both are
overwritten in place, so the store does not grow with the number of calls.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.msgpack import Decoder, decode, encode

from distckpt.comm.failures import EVERY_RANK, Call, absent
from distckpt.errors import Failure, RankTimeoutError, name_ranks
from distckpt.process.threads import Deadline, DeadlinePassed, Worker

T = TypeVar("T")
logger = logging.getLogger("distckpt")

LARGEST_VALUE = 4 << 20
"""TCPStore drops the connection on a value above 8 MiB."""

_COMMAND_BYTES, _COMMAND_KEYS = 16 << 10, 256
"""TCPStore parses a command anew after every 4 KiB that arrives, on its only thread."""

REMIND_AFTER_SECONDS = 60.0
_ANNOUNCEMENT = "distckpt/lobby"
_INLINE = 4096
FAREWELL_SECONDS = 2.0
"""How long a rank that is giving up tries to say so."""
Payload = bytes | list[str]
"""Bytes, or the keys of their parts if they are too many to fetch at every poll."""

_ALONE = f"{EVERY_RANK} For one process to use it alone, pass distributed=False."
_HOST = "The store is hosted by rank 0 or by the launcher, so that process has probably died or hangs."


class Store(Protocol):
    """What we use of a c10d store."""

    def clone(self) -> Store: ...
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, value: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[Any]) -> None: ...


class StoreClient:
    """A private connection on a thread of its own: a store call never returns if the host is frozen."""

    def __init__(self, store: Store, timeout: float) -> None:
        self._connection, self._timeout = cache(lambda: store.clone()), timeout
        self._worker = Worker("distckpt-store")

    def run(self, operation: Callable[[Store], T], timeout: float | None = None) -> T:
        deadline = Deadline(min(self._timeout, timeout or self._timeout))
        try:
            return self._worker.run(lambda: operation(self._connection()), deadline)
        except DeadlinePassed:
            raise RankTimeoutError(
                f"the job's store did not answer for {deadline.seconds:g} s. {_HOST}"
            ) from None
        except Exception as error:
            raise RankTimeoutError(f"the connection to the job's store was lost. {_HOST}") from error

    def close(self) -> None:
        self._worker.close()
        self._connection.cache_clear()


def put(store: Store, values: dict[str, bytes]) -> None:
    """In order, and in small commands. A large value goes alone."""
    batch: dict[str, bytes] = {}
    size = 0
    for key, value in values.items():
        if (size := size + len(key) + len(value)) > _COMMAND_BYTES and batch:
            store.multi_set(list(batch), list(batch.values()))
            batch, size = {}, len(key) + len(value)
        batch[key] = value
    if batch:
        store.multi_set(list(batch), list(batch.values()))


def get(store: Store, keys: list[str]) -> list[bytes]:
    """Keys that exist."""
    batches = (keys[start : start + _COMMAND_KEYS] for start in range(0, len(keys), _COMMAND_KEYS))
    return [value for batch in batches for value in store.multi_get(batch)]


def delete(store: Store, keys: list[str]) -> None:
    for key in keys:
        store.delete_key(key)


def peek(store: Store, key: str) -> bytes | None:
    """A key's value, or None at once where `get` would wait for it."""
    value = store.compare_set(key, "?", "?")
    return None if value == b"?" else value


def polls(world_size: int, sleep: Callable[[float], object] = time.sleep) -> Iterator[float]:
    """Yield the time waited so far, ever more slowly, so that waiting adds about 3% to the wait.

    `Store.wait` cannot be interrupted and logs each expiry. The pauses grow with the job, which holds
    the load on the store below 100,000 requests a second, and near 5,000 in a long wait.
    """
    start = time.monotonic()
    shortest, longest = world_size * 0.00001, max(0.004, world_size * 0.0002)
    while True:
        yield (waited := time.monotonic() - start)
        sleep(max(shortest, min(waited / 32, longest)))


class Note(msgspec.Struct, array_like=True):
    beat: int = 0
    """Rises while the rank is busy in one of our calls."""
    alive: int = 0
    """Rises while its program runs, in one of our calls or not."""
    turn: int = 0
    """Counts the rank's exchanges."""
    meeting: int = 0
    """The turn with which its latest meeting opened."""
    call: Call | None = None
    offer: Payload | Failure | None = None
    """What it brings to this turn; None once it no longer waits for a reply."""
    finished: int = 0
    """The latest meeting that it is done with, and why, if it broke off."""
    reason: Failure | None = None
    farewell: Failure | None = None
    """Set once it has left for good."""


class Reply(msgspec.Struct, array_like=True):
    turn: int = 0
    meeting: int = 0
    """Rank 0's number for the meeting."""
    answer: tuple[Payload, Payload] = b"", b""
    """The part for this rank, and the part for all."""
    failure: Failure | None = None


_decode_note = Decoder(Note).decode
_decode_reply = Decoder(Reply).decode


def encode_message(message: Note | Reply | Failure) -> bytes:
    """A failure may quote a path that is not UTF-8, which MessagePack cannot hold."""
    try:
        return encode(message)
    except UnicodeEncodeError:
        return encode(_escaped(msgspec.to_builtins(message, builtin_types=(bytes,))))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


class Reminder:
    """Warns once of a long wait, as NCCL's watchdog may end the job before `timeout` does."""

    def __init__(self, call: Call) -> None:
        self._call: Call | None = call

    def consider(self, waited: float, absent: Iterable[int]) -> None:
        if self._call is not None and waited > REMIND_AFTER_SECONDS:
            logger.warning("still waiting for %s to call %s. %s", name_ranks(absent), self._call, EVERY_RANK)
            self._call = None


class Mailboxes:
    def __init__(self, store: Store, rank: int, size: int, timeout: float, call: Call) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.timeout = timeout
        self.client = StoreClient(store, timeout)
        self.note = Note()
        self._lock = threading.Lock()
        self._parts: list[str] = []
        self._serial = count()
        self.space = self._host(call) if self.rank == 0 else self._join(call)

    def _host(self, call: Call) -> str:
        """Announce a fresh namespace. A store outlives restarts, so no counter in it can be trusted."""
        self.space = f"distckpt/{secrets.token_hex(8)}"
        blank = {self._key("alarm"): b""}
        for rank in range(self.size):
            blank |= {self._key("note", rank): encode(Note()), self._key("reply", rank): encode(Reply())}
        self.client.run(lambda store: put(store, blank | {_ANNOUNCEMENT: self.space.encode()}))
        late, reminder = list(range(1, self.size)), Reminder(call)
        deadline = Deadline(self.timeout)
        try:
            for waited in polls(self.size):
                late = [rank for rank, note in self.notes(late).items() if not note.beat]
                if not late or deadline.passed:
                    break
                reminder.consider(waited, late)
        finally:
            self.client.run(lambda store: store.delete_key(_ANNOUNCEMENT), FAREWELL_SECONDS if late else None)
        self.client.run(lambda store: put(store, {self._key("late"): encode({"ranks": late})}))
        if late:
            raise absent(late, call, self.timeout, _ALONE).error()
        return self.space

    def _join(self, call: Call) -> str:
        self.space, deadline, reminder = "", Deadline(self.timeout), Reminder(call)
        for waited in polls(self.size):
            # In this order: once all ranks have joined our namespace, the next may already be announced.
            announced = self.client.run(lambda store: peek(store, _ANNOUNCEMENT))
            if self.space and (verdict := self.client.run(lambda store: peek(store, self._key("late")))):
                if late := decode(verdict)["ranks"]:
                    raise absent(late, call, self.timeout, _ALONE).error()
                return self.space
            # A killed job may have left its announcement behind, so keep watching for a newer one.
            if announced and announced.decode() != self.space:
                self.space, deadline = announced.decode(), Deadline(self.timeout + FAREWELL_SECONDS)
                self.post()
            elif deadline.passed:
                break
            elif not self.space:
                reminder.consider(waited, [0])
        raise absent([0], call, self.timeout, _ALONE).error()

    def _key(self, *parts: object) -> str:
        return "/".join([self.space, *map(str, parts)])

    def post(self, timeout: float | None = None, **changes: Any) -> None:
        """Change this rank's note, which counts as progress."""
        with self._lock:
            self.note = msgspec.structs.replace(self.note, beat=self.note.beat + 1, **changes)
        self._send_note(timeout)

    def show_life(self, in_a_call: bool) -> None:
        with self._lock:
            note = self.note
            self.note = msgspec.structs.replace(note, alive=note.alive + 1, beat=note.beat + in_a_call)
        self._send_note(FAREWELL_SECONDS)

    def _send_note(self, timeout: float | None) -> None:
        """The client's one thread takes the note as it then is, so an older one never overwrites a newer."""
        key = self._key("note", self.rank)
        self.client.run(lambda store: put(store, {key: encode_message(self.note)}), timeout)

    def notes(self, ranks: Iterable[int]) -> dict[int, Note]:
        keys = {rank: self._key("note", rank) for rank in ranks}
        values = self.client.run(lambda store: get(store, list(keys.values())))
        return dict(zip(keys, map(_decode_note, values), strict=True))

    def from_leader(self) -> tuple[Reply, Note]:
        """This rank's reply, and rank 0's note from no later than that."""
        keys = [self._key("note", 0), self._key("reply", self.rank)]
        note, reply = self.client.run(lambda store: store.multi_get(keys))
        return _decode_reply(reply), _decode_note(note)

    def reply(self, replies: Mapping[int, Reply], timeout: float | None) -> None:
        values = {self._key("reply", rank): encode_message(reply) for rank, reply in replies.items()}
        self.client.run(lambda store: put(store, values), timeout)

    def raise_alarm(self, meeting: int) -> None:
        self.client.run(lambda store: store.set(self._key("alarm"), str(meeting)), FAREWELL_SECONDS)

    def alarmed(self, meeting: int) -> bool:
        return self.client.run(lambda store: peek(store, self._key("alarm"))) == str(meeting).encode()

    def pack(self, data: bytes) -> Payload:
        if len(data) <= _INLINE:
            return data
        parts = {
            self._key("part", self.rank, next(self._serial)): data[start : start + LARGEST_VALUE]
            for start in range(0, len(data), LARGEST_VALUE)
        }
        self._parts += parts
        self.client.run(lambda store: put(store, parts))
        return list(parts)

    def unpack(self, payload: Payload) -> bytes:
        if isinstance(payload, bytes):
            return payload
        return b"".join(self.client.run(lambda store: store.multi_get(payload)))

    def discard_parts(self) -> None:
        """Remove what `pack` stored. Only once its readers have answered: a missing key blocks them."""
        if parts := self._parts:
            self._parts = []
            self.client.run(lambda store: delete(store, parts))

    def close(self, farewell: Failure, patient: bool) -> None:
        """Leave for good. The last rank out removes the keys: if it can, rank 0, which may host the store."""
        self.post(FAREWELL_SECONDS, offer=None, farewell=farewell)
        for waited in polls(2) if patient and self.rank == 0 else ():
            others = self.client.run(lambda store: store.add(self._key("gone"), 0), FAREWELL_SECONDS)
            if others == self.size - 1 or waited > FAREWELL_SECONDS:
                break
        if self.client.run(lambda store: store.add(self._key("gone"), 1), FAREWELL_SECONDS) == self.size:
            keys = [self._key(kind, rank) for kind in ("note", "reply") for rank in range(self.size)]
            keys += [self._key("alarm"), self._key("late"), self._key("gone"), *self._parts]
            self.client.run(lambda store: delete(store, keys), FAREWELL_SECONDS)
