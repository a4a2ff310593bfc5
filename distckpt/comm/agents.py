"""Work that rank 0 hands to a thread on other ranks, at any time and not only in a collective call.

Requests and answers are control messages. Each rank has one request at most, and a new one cancels it.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from distckpt.comm.failures import farewell
from distckpt.comm.store import FAREWELL_SECONDS, Mailboxes, Note, Reply
from distckpt.errors import Code, Failure, RankTimeoutError
from distckpt.process.exiting import when_program_ends
from distckpt.process.threads import Deadline, Ticker, join

Progress = Callable[[], None]
Handler = Callable[[bytes, Progress], bytes]
"""From a request to its answer. It calls `Progress` as it gets on, which raises once no one waits."""

_LONGEST_PAUSE = 0.5
_DEAD_AFTER = 10.0
"""Well within the 30 s that launchers leave the other ranks once one has died."""
_BUSY = b"busy"


class NoAnswer(NamedTuple):
    failure: Failure
    may_go_on: bool
    """Whether the rank fell silent, and so may still be at the work. If not, it has stopped for good."""


class _Cancelled(Exception):
    pass


def _pause(waited: float, pollers: int) -> float:
    """Waiting adds an eighth at most, and all pollers together ask the store 5,000 times a second at most."""
    return max(min(waited / 8, _LONGEST_PAUSE), 0.0005, pollers * 0.0002)


def _beat_seconds(boxes: Mailboxes) -> float:
    return min(boxes.timeout / 8, 1)


class Dispatcher:
    """Rank 0's end. Any thread may use it."""

    def __init__(self, boxes: Mailboxes, heartbeats: bool) -> None:
        """With `heartbeats`, agents show life while they work, and one that does not is soon given up."""
        self._boxes, self._lock, self._turn = boxes, threading.Lock(), 0
        self._patience = 1.25 * boxes.timeout  # if a rank's storage hangs, that rank says so first
        if heartbeats:
            self._patience = min(self._patience, _DEAD_AFTER)
        self._next_beat = 0.0
        self._suspects: set[int] = set()
        """Ranks that are given only a moment to answer."""

    def ask(
        self, requests: Mapping[int, bytes], waiting: Progress, meanwhile: Callable[[], object]
    ) -> dict[int, bytes | Failure | NoAnswer]:
        """Send each rank its request, run `meanwhile`, and wait for the answers."""
        if not requests:
            meanwhile()
            return {}
        while not self._lock.acquire(timeout=0.1):
            waiting()
        unanswered = list(requests)
        try:
            self._send(requests)
            meanwhile()
            answers = self._collect(set(requests), waiting)
            if not (unanswered := [rank for rank, each in answers.items() if isinstance(each, NoAnswer)]):
                self._boxes.discard_parts()
            return answers
        except RankTimeoutError as error:  # the store's
            unanswered = []
            return dict.fromkeys(requests, NoAnswer(replace(Failure.of(error), code=Code.STORAGE), True))
        finally:
            try:
                with suppress(RankTimeoutError):
                    if unanswered:
                        self._send(dict.fromkeys(unanswered, b""), FAREWELL_SECONDS)
            finally:
                self._lock.release()

    def suspect_all(self) -> None:
        """Some rank has let a deadline pass already, so a clean-up must not wait as long again."""
        self._suspects = set(range(self._boxes.size))

    def set_busy(self, busy: bool) -> None:
        """While it is busy, ranks that are leaving stay to answer."""
        with suppress(RankTimeoutError):
            self._boxes.post(FAREWELL_SECONDS, offer=_BUSY if busy else None)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.set_busy(True)
        try:
            yield
        finally:
            self.set_busy(False)

    def show_progress(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _beat_seconds(self._boxes)
            with suppress(RankTimeoutError):
                self._boxes.post(FAREWELL_SECONDS)

    def close(self, finish: bool) -> None:
        _leave(self._boxes, patient=finish)

    def _send(self, requests: Mapping[int, bytes], timeout: float | None = None) -> None:
        self._turn += 1
        packed = {request: self._boxes.pack(request) for request in set(requests.values())}
        replies = {rank: Reply(self._turn, answer=(packed[each], b"")) for rank, each in requests.items()}
        self._boxes.reply(replies, timeout)

    def _collect(self, awaited: set[int], waiting: Progress) -> dict[int, bytes | Failure | NoAnswer]:
        boxes, start = self._boxes, time.monotonic()
        answers: dict[int, bytes | Failure | NoAnswer] = {}
        seen: dict[int, tuple[int, Deadline]] = {}
        patience = self._patience
        while awaited:
            time.sleep(_pause(time.monotonic() - start, 1))
            for rank, note in boxes.notes(awaited).items():
                if note.turn == self._turn:
                    self._suspects.discard(rank)
                if rank not in seen or seen[rank][0] != note.beat:
                    hasty = rank in self._suspects
                    seen[rank] = note.beat, Deadline(min(patience, FAREWELL_SECONDS) if hasty else patience)
                if note.turn == self._turn and note.offer is not None:
                    offer = note.offer
                    answers[rank] = offer if isinstance(offer, Failure) else boxes.unpack(offer)
                elif note.farewell is not None:
                    answers[rank] = _no_answer(rank, "has closed its manager.", note.turn == self._turn)
                elif seen[rank][1].passed:
                    self._suspects.add(rank)
                    answers[rank] = _no_answer(rank, "does not answer, and has died or hangs.", True)
            awaited -= answers.keys()
            self.show_progress()
            waiting()
        return answers


def _no_answer(rank: int, cause: str, may_go_on: bool) -> NoAnswer:
    return NoAnswer(Failure(Code.STORAGE, cause, "See its log.", names_action=True, ranks=(rank,)), may_go_on)


class Agent:
    """Another rank's end: a thread that looks for requests, ever more slowly while none comes."""

    def __init__(self, boxes: Mailboxes, handler: Handler | None, pollers: int, heartbeats: bool) -> None:
        """A rank that will get no requests has no `handler`. `pollers` is how many ranks have one."""
        self._boxes, self._pollers, self._heartbeats = boxes, pollers, heartbeats
        self._woken, self._left = threading.Event(), threading.Lock()
        self._leaving = self._stopped = False
        self._next_beat = 0.0
        self._thread = threading.Thread(target=self._run, args=(handler,), name="distckpt-agent", daemon=True)
        if handler is not None:
            self._thread.start()
        when_program_ends(self._at_exit)

    def wake(self) -> None:
        """Requests are about to come."""
        self._woken.set()

    def dismiss(self) -> None:
        """The thread ends by itself, once rank 0 is no longer busy. A finalizer may call this."""
        self._leaving = True

    def close(self, finish: bool) -> None:
        """With `finish`, stay for as long as rank 0 is busy and makes progress."""
        self._leaving, self._stopped = True, self._stopped or not finish
        try:
            self.wake()
            join(self._thread, FAREWELL_SECONDS if self._stopped else None)
        finally:
            self._stopped = True
            self._leave()

    def _at_exit(self) -> None:
        self.close(finish=True)

    def _leave(self) -> None:
        if self._left.acquire(blocking=False):
            _leave(self._boxes, patient=False)

    def _run(self, handler: Handler) -> None:
        boxes, since = self._boxes, time.monotonic()
        beat, silence = -1, Deadline(boxes.timeout)
        while not self._stopped:
            leaving = self._leaving
            try:
                reply, leader = boxes.from_leader()
                if leader.beat != beat:
                    beat = leader.beat
                    silence.renew()
                is_silent = silence.passed
                if reply.turn != boxes.note.turn:
                    self._answer(reply, handler)
                    since = time.monotonic()
                    silence.renew()
                elif leader.farewell is not None or (leaving and (is_silent or not _is_busy(leader))):
                    break
            except RankTimeoutError as error:  # the rank's own thread finds that too, and says so
                if self._leaving or error.__cause__ is not None:  # else the store may only have been frozen
                    break
            if self._woken.wait(_pause(time.monotonic() - since, self._pollers)):
                self._woken.clear()
                since = time.monotonic()
        if self._leaving:
            self._leave()

    def _beat(self) -> None:
        with suppress(RankTimeoutError):
            self._boxes.post(FAREWELL_SECONDS)

    def _answer(self, reply: Reply, handler: Handler) -> None:
        boxes = self._boxes

        def progress() -> None:
            if self._stopped:
                raise _Cancelled
            if time.monotonic() >= self._next_beat:
                self._next_beat = time.monotonic() + _beat_seconds(boxes)
                boxes.post()
                now, leader = boxes.from_leader()
                if now.turn != reply.turn or leader.farewell is not None:
                    raise _Cancelled

        boxes.discard_parts()
        boxes.post(turn=reply.turn, offer=None)
        self._next_beat = time.monotonic() + _beat_seconds(boxes)
        if not (request := boxes.unpack(reply.answer[0])):
            return
        heartbeat = Ticker(self._beat, _beat_seconds(boxes), "distckpt-agent") if self._heartbeats else None
        try:
            boxes.post(offer=boxes.pack(handler(request, progress)))
        except _Cancelled:
            pass
        except Exception as error:
            boxes.post(offer=Failure.of(error, "working for rank 0"))
        finally:
            if heartbeat:
                heartbeat.close()


class Crew(NamedTuple):
    """This rank's end of each channel over which rank 0 hands out work, in the order that they close."""

    uploads: Dispatcher | Agent | None = None
    disks: Dispatcher | Agent | None = None


def _is_busy(leader: Note) -> bool:
    return leader.offer == _BUSY


def _leave(boxes: Mailboxes, patient: bool) -> None:
    with suppress(RankTimeoutError):
        boxes.close(farewell(None), patient)
    boxes.client.close()
