"""The keys that a set of ranks keeps in the store: how they are agreed on, used and removed.

Each rank has one note, which it alone writes, and one reply, which rank 0 writes. Both are
overwritten in place, so the store does not grow with the number of calls.
"""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

import msgspec
from msgspec.msgpack import Decoder, encode

from distckpt.errors import RankTimeoutError
from distckpt.runtime.failure import Failure, name_ranks
from distckpt.runtime.group import Group
from distckpt.runtime.line import LARGEST_VALUE, Line, delete, peek, polls, put

logger = logging.getLogger("distckpt")

REMIND_AFTER_SECONDS = 60.0
_LOBBY = "distckpt/lobby"
_INLINE = 4096
FAREWELL_SECONDS = 2.0
"""How long a rank that is giving up tries to say so."""

Parcel = bytes | list[str]
"""A payload, or the keys of its parts if it is too large to fetch at every poll."""


class Note(msgspec.Struct, array_like=True):
    beat: int = 0
    """Rises with every sign of life."""
    turn: int = 0
    """Counts the rank's exchanges."""
    meeting: int = 0
    """The turn with which its latest meeting opened."""
    label: str = ""
    offer: Parcel | Failure | None = None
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
    answer: Parcel | Failure = b""


_decode_note = Decoder(Note).decode
_decode_reply = Decoder(Reply).decode


def absence(ranks: Iterable[int], call: str, timeout: float) -> str:
    return f"{name_ranks(ranks)} did not call {call} within {timeout:g} s. {EVERY_RANK}"


EVERY_RANK = "Every rank must call it, in the same order: do not put it under `if rank == 0`."
_ALONE = " For one process to use it alone, pass distributed=False."


class Reminder:
    """Warns once of a long wait, as NCCL's watchdog may end the job before `timeout` does."""

    def __init__(self, call: str) -> None:
        self._call: str | None = call

    def consider(self, waited: float, absent: Iterable[int]) -> None:
        if self._call is not None and waited > REMIND_AFTER_SECONDS:
            logger.warning("still waiting for %s to call %s. %s", name_ranks(absent), self._call, EVERY_RANK)
            self._call = None


class Mailboxes:
    def __init__(self, group: Group, timeout: float, call: str) -> None:
        assert group.store is not None
        self.rank, self.size, self.store = group.rank, group.size, group.store
        self.timeout = timeout
        self.line = Line(group.store, timeout)
        self.note = Note()
        self._lock = threading.Lock()
        self._parts: list[str] = []
        self._serial = count()
        self.space = self._host(call) if self.rank == 0 else self._join(call)

    def _host(self, call: str) -> str:
        """Announce a fresh namespace. A store outlives restarts, so no counter in it can be trusted."""
        self.space = f"distckpt/{secrets.token_hex(8)}"
        blank = {self._key("alarm"): b""}
        for rank in range(self.size):
            blank |= {self._key("note", rank): encode(Note()), self._key("reply", rank): encode(Reply())}
        self.line.run(lambda store: put(store, blank | {_LOBBY: self.space.encode()}))
        absent, reminder = list(range(1, self.size)), Reminder(call)
        try:
            for waited in polls(2):
                absent = [rank for rank, note in self.notes(absent).items() if not note.beat]
                if not absent or waited > self.timeout:
                    break
                reminder.consider(waited, absent)
        finally:
            self.line.run(lambda store: store.delete_key(_LOBBY), FAREWELL_SECONDS if absent else None)
        verdict = absence(absent, call, self.timeout) + _ALONE if absent else "open"
        self.line.run(lambda store: store.set(self._key("door"), verdict))
        if absent:
            raise RankTimeoutError(verdict)
        return self.space

    def _join(self, call: str) -> str:
        self.space, deadline, reminder = "", self.timeout, Reminder(call)
        for waited in polls(self.size):
            # Lobby first: once our door is open, the lobby may already announce the next namespace.
            announced = self.line.run(lambda store: peek(store, _LOBBY))
            if self.space and (verdict := self.line.run(lambda store: peek(store, self._key("door")))):
                if verdict != b"open":
                    raise RankTimeoutError(verdict.decode())
                return self.space
            # A killed job may have left its announcement behind, so keep watching for a newer one.
            if announced and announced.decode() != self.space:
                self.space, deadline = announced.decode(), waited + self.timeout + FAREWELL_SECONDS
                self.post()
            elif waited > deadline:
                break
            elif not self.space:
                reminder.consider(waited, [0])
        raise RankTimeoutError(absence([0], call, self.timeout) + _ALONE)

    def _key(self, *parts: object) -> str:
        return "/".join([self.space, *map(str, parts)])

    def post(self, timeout: float | None = None, **changes: Any) -> None:
        """Change this rank's note, which counts as a sign of life."""
        with self._lock:
            self.note = msgspec.structs.replace(self.note, beat=self.note.beat + 1, **changes)
            values = {self._key("note", self.rank): encode(self.note)}
            self.line.run(lambda store: put(store, values), timeout)

    def notes(self, ranks: Iterable[int]) -> dict[int, Note]:
        keys = {rank: self._key("note", rank) for rank in ranks}
        values = self.line.run(lambda store: store.multi_get(list(keys.values())))
        return dict(zip(keys, map(_decode_note, values), strict=True))

    def from_leader(self) -> tuple[Reply, Note]:
        """This rank's reply, and rank 0's note from no later than that."""
        keys = [self._key("note", 0), self._key("reply", self.rank)]
        note, reply = self.line.run(lambda store: store.multi_get(keys))
        return _decode_reply(reply), _decode_note(note)

    def reply(self, replies: Mapping[int, Reply]) -> None:
        values = {self._key("reply", rank): encode(reply) for rank, reply in replies.items()}
        self.line.run(lambda store: put(store, values))

    def raise_alarm(self, meeting: int) -> None:
        self.line.run(lambda store: store.set(self._key("alarm"), str(meeting)), FAREWELL_SECONDS)

    def alarmed(self, meeting: int) -> bool:
        return self.line.run(lambda store: store.get(self._key("alarm"))) == str(meeting).encode()

    def pack(self, payload: bytes) -> Parcel:
        if len(payload) <= _INLINE:
            return payload
        parts = {
            self._key("part", self.rank, next(self._serial)): payload[start : start + LARGEST_VALUE]
            for start in range(0, len(payload), LARGEST_VALUE)
        }
        self._parts += parts
        self.line.run(lambda store: put(store, parts))
        return list(parts)

    def unpack(self, parcel: Parcel) -> bytes:
        if isinstance(parcel, bytes):
            return parcel
        return b"".join(self.line.run(lambda store: store.multi_get(parcel)))

    def discard_parcels(self) -> None:
        """Remove what `pack` stored. Only once its readers have answered: a missing key blocks them."""
        if parts := self._parts:
            self._parts = []
            self.line.run(lambda store: delete(store, parts))

    def close(self, farewell: Failure, patient: bool) -> None:
        """Leave for good. The last rank out removes the keys: if it can, rank 0, which may host the store."""
        self.post(FAREWELL_SECONDS, offer=None, farewell=farewell)
        for waited in polls(2) if patient and self.rank == 0 else ():
            others = self.line.run(lambda store: store.add(self._key("gone"), 0), FAREWELL_SECONDS)
            if others == self.size - 1 or waited > FAREWELL_SECONDS:
                break
        if self.line.run(lambda store: store.add(self._key("gone"), 1), FAREWELL_SECONDS) == self.size:
            keys = [self._key(kind, rank) for kind in ("note", "reply") for rank in range(self.size)]
            keys += [self._key("alarm"), self._key("door"), self._key("gone"), *self._parts]
            self.line.run(lambda store: delete(store, keys), FAREWELL_SECONDS)
