"""The one primitive: every rank brings an offer to rank 0, which answers each, within a deadline.

Exchanges come in meetings, one for each public call. A meeting opens when all ranks have come to the
same call. No count of calls has to match, so ranks that fell out of step agree again at the next one.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from distckpt.runtime.failure import Failure, blame, name_ranks, timed_out
from distckpt.runtime.line import polls
from distckpt.runtime.mailboxes import (
    FAREWELL_SECONDS,
    Mailboxes,
    Note,
    Parcel,
    Reminder,
    Reply,
    absence,
)

Answer = Callable[[list[bytes]], list[bytes] | Failure]
"""Runs on rank 0: from every rank's offer to every rank's answer."""


class Exchange(ABC):
    def __init__(self, boxes: Mailboxes, beat: Callable[[], None]) -> None:
        self.boxes = boxes
        self.meeting = 0
        """Rank 0's number for the current meeting."""
        self.lost: tuple[int, int] | None = None
        """A meeting, and a rank that has already let a deadline pass in it."""
        self._beat = beat

    @abstractmethod
    def exchange(self, label: str, offer: bytes | Failure, answer: Answer, opens: bool) -> bytes | Failure:
        """This rank's answer, or the failure that all ranks are given."""

    def finish(self, reason: Failure | None, patient: bool) -> None:
        """End the meeting; with a reason, so that ranks which are still in it fail too."""
        timeout = None if patient else FAREWELL_SECONDS
        self.boxes.post(timeout, offer=None, finished=self.boxes.note.meeting, reason=reason)


class Follower(Exchange):
    def exchange(self, label: str, offer: bytes | Failure, answer: Answer, opens: bool) -> bytes | Failure:
        boxes = self.boxes
        turn = boxes.note.turn + 1
        parcel = offer if isinstance(offer, Failure) else boxes.pack(offer)
        boxes.post(turn=turn, meeting=turn if opens else boxes.note.meeting, label=label, offer=parcel)
        silence = _Silence(boxes.timeout)
        for _ in polls(boxes.size):
            reply, leader = boxes.from_leader()
            if reply.turn == turn:
                break
            if not opens and leader.finished >= self.meeting and leader.reason is not None:
                return leader.reason
            if leader.farewell is not None:
                return blame({0: _farewell(leader.farewell, label)})
            if silence.exceeded(0, leader):
                return self._give_up(label, opens)
        self.meeting = reply.meeting
        if isinstance(reply.answer, Failure):
            return reply.answer
        boxes.discard_parcels()
        return boxes.unpack(reply.answer)

    def _give_up(self, label: str, opens: bool) -> Failure:
        boxes = self.boxes
        if not opens:
            return _silent([0], label, boxes.timeout)
        absent = [rank for rank, note in boxes.notes(range(boxes.size)).items() if note.label != label]
        return timed_out(absence({0, *absent}, label, boxes.timeout))


class Leader(Exchange):
    def __init__(self, boxes: Mailboxes, beat: Callable[[], None]) -> None:
        super().__init__(boxes, beat)
        self._answered = dict.fromkeys(range(1, boxes.size), 0)
        self._present: dict[int, Note] = {}

    def exchange(self, label: str, offer: bytes | Failure, answer: Answer, opens: bool) -> bytes | Failure:
        boxes = self.boxes
        if opens:
            self.meeting += 1
        failures, silent = self._collect(label, opens)
        if isinstance(offer, Failure):
            failures[0] = offer
        outcome: list[bytes] | Failure
        if failures:
            outcome = blame(failures)
        elif silent:
            late = absence(silent, label, boxes.timeout)
            outcome = timed_out(late) if opens else _silent(silent, label, boxes.timeout)
        elif any(note.label != label for note in self._present.values()):
            outcome = _out_of_step({0: label} | {rank: note.label for rank, note in self._present.items()})
        else:
            boxes.discard_parcels()
            offers = [offer, *(self._present[rank].offer for rank in self._answered)]
            outcome = answer([boxes.unpack(parcel) for parcel in offers])  # type: ignore[arg-type]
        self._answer(outcome)
        return outcome if isinstance(outcome, Failure) else outcome[0]

    def _collect(self, label: str, opens: bool) -> tuple[dict[int, Failure], list[int]]:
        """Wait until each rank has made its offer, broken off, or been silent for too long."""
        members, self._present = self._present, {}
        failures: dict[int, Failure] = {}
        silent: list[int] = []
        awaited = set(self._answered)
        silence = _Silence(self.boxes.timeout)
        reminder = Reminder(label)
        for waited in polls(2):
            for rank, note in self.boxes.notes(awaited).items():
                meeting = note.turn if opens else members[rank].meeting
                if note.offer is not None and note.turn > self._answered[rank] and note.meeting == meeting:
                    self._present[rank] = note
                    if isinstance(note.offer, Failure):
                        failures[rank] = note.offer
                elif not opens and note.finished >= meeting:
                    failures[rank] = _broke_off(note.reason, label)
                elif note.farewell is not None:
                    failures[rank] = _farewell(note.farewell, label)
                elif (self.meeting, rank) == self.lost or silence.exceeded(rank, note):
                    silent.append(rank)
                else:
                    continue
                awaited.remove(rank)
            if not awaited:
                break
            if opens:
                reminder.consider(waited, awaited)
            self._beat()
        return failures, silent

    def _answer(self, outcome: list[bytes] | Failure) -> None:
        packed: dict[bytes, Parcel] = {}  # an answer for all is stored once
        replies = {}
        for rank, note in self._present.items():
            self._answered[rank] = note.turn
            if isinstance(outcome, Failure):
                replies[rank] = Reply(note.turn, self.meeting, outcome)
                continue
            if outcome[rank] not in packed:
                packed[outcome[rank]] = self.boxes.pack(outcome[rank])
            replies[rank] = Reply(note.turn, self.meeting, packed[outcome[rank]])
        self.boxes.reply(replies)

    def finish(self, reason: Failure | None, patient: bool) -> None:
        if reason is not None:
            self.boxes.post(FAREWELL_SECONDS, finished=self.meeting, reason=reason)
        if not patient:
            return
        # This process may host the store and exit next, so see that the others have their answers.
        unread = dict(self._present)
        for waited in polls(2):
            for rank, note in self.boxes.notes(unread).items():
                if note.turn > unread[rank].turn or note.offer is None:
                    del unread[rank]
            if not unread:
                self.boxes.discard_parcels()
            if not unread or waited > min(self.boxes.timeout, 5):
                return


class _Silence:
    """Tells when a rank's note has stood still for the timeout, by this rank's clock alone."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._seen: dict[int, tuple[int, float]] = {}

    def exceeded(self, rank: int, note: Note) -> bool:
        now = time.monotonic()
        beat, since = self._seen.get(rank, (None, now))
        if beat != note.beat:
            self._seen[rank] = note.beat, now
            return False
        return now - since > self._timeout


def _silent(ranks: list[int], label: str, timeout: float) -> Failure:
    return timed_out(
        f"{name_ranks(ranks)} made no progress for {timeout:g} s in {label}, and has died or hangs. "
        "See its log; if the storage is only slow, raise `timeout`."
    )


def _broke_off(reason: Failure | None, label: str) -> Failure:
    return reason or Failure("CheckpointError", f"left {label} early.")


def _farewell(farewell: Failure, label: str) -> Failure:
    return Failure(farewell.kind, f"did not call {label}: {farewell.message}")


def _out_of_step(labels: dict[int, str]) -> Failure:
    callers: dict[str, list[int]] = {}
    for rank, label in sorted(labels.items()):
        callers.setdefault(label, []).append(rank)
    calls = "; ".join(f"{name_ranks(ranks)} called {label}" for label, ranks in list(callers.items())[:8])
    only_saves = all(label.startswith(("save(", "maybe_save(")) for label in callers)
    return Failure(
        "StepConflictError" if only_saves else "CheckpointError",
        f"the ranks are out of step: {calls}. Every rank must make the same calls, with the same step.",
    )
