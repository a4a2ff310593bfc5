"""The one primitive: rank 0 gathers an offer from every rank and answers each, within a deadline.

Exchanges come in meetings, one for each public call. A meeting opens when all ranks have come to the
same call. No count of calls has to match, so ranks that fell out of step agree again at the next one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

from distckpt.comm.failures import Call, absent, blame, compact, expanded, gone, out_of_step, silent
from distckpt.comm.store import FAREWELL_SECONDS, Mailboxes, Note, Reminder, Reply, polls
from distckpt.errors import Code, Failure
from distckpt.process.threads import Deadline

Answer = tuple[bytes, bytes]
"""The part for one rank, and the part for all."""

_MOST_NAMED = 256
"""Without rank 0, every rank looks for itself at who else is absent. So it looks only at the first ranks."""


class Exchange(ABC):
    def __init__(self, boxes: Mailboxes, waiting: Callable[[], None]) -> None:
        """`waiting` is called often while rank 0 waits for offers."""
        self.boxes, self._waiting = boxes, waiting
        self.meeting = 0
        """Rank 0's number for the current meeting."""
        self.lost: tuple[int, int] | None = None
        """A meeting, and a rank that has already let a deadline pass in it."""

    @abstractmethod
    def offer(self, call: Call, offer: bytes | Failure, opens: bool) -> list[bytes] | Failure:
        """The first half. Rank 0 gets every rank's offer, or the failure to pass on. Others get no offers."""

    @abstractmethod
    def answer(self, call: Call, answers: list[Answer] | Failure, opens: bool) -> Answer | Failure:
        """The second half: what rank 0 gives this rank. Other ranks' `answers` are ignored."""

    def finish(self, reason: Failure | None, patient: bool) -> None:
        """End the meeting; with a reason, so that ranks which are still in it fail too."""
        timeout = None if patient else FAREWELL_SECONDS
        self.boxes.post(
            timeout, offer=None, finished=self.boxes.note.meeting, reason=reason and compact(reason)
        )


class Follower(Exchange):
    def offer(self, call: Call, offer: bytes | Failure, opens: bool) -> list[bytes]:
        boxes = self.boxes
        turn = boxes.note.turn + 1
        payload = offer if isinstance(offer, Failure) else boxes.pack(offer)
        boxes.post(turn=turn, meeting=turn if opens else boxes.note.meeting, call=call, offer=payload)
        return []

    def answer(self, call: Call, answers: list[Answer] | Failure, opens: bool) -> Answer | Failure:
        boxes = self.boxes
        silence = _Silence(boxes.timeout, call.patient)
        for _ in polls(boxes.size):
            reply, leader = boxes.from_leader()
            if reply.turn == boxes.note.turn:
                break
            if not opens and leader.finished >= self.meeting and leader.reason is not None:
                return expanded(leader.reason)
            if leader.farewell is not None:
                return blame({0: gone(leader.farewell, call)})
            if silence.exceeded(0, leader):
                if not opens:
                    return silent([0], call, boxes.timeout)
                named = range(min(boxes.size, _MOST_NAMED))
                late = {rank for rank, note in boxes.notes(named).items() if note.call != call}
                return absent({0, *late}, call, boxes.timeout)
        self.meeting = reply.meeting
        if reply.failure is not None:
            return expanded(reply.failure)
        boxes.discard_parts()
        return boxes.unpack(reply.answer[0]), boxes.unpack(reply.answer[1])


class Leader(Exchange):
    def __init__(self, boxes: Mailboxes, waiting: Callable[[], None]) -> None:
        super().__init__(boxes, waiting)
        self._answered = dict.fromkeys(range(1, boxes.size), 0)
        self._present: dict[int, Note] = {}

    def offer(self, call: Call, offer: bytes | Failure, opens: bool) -> list[bytes] | Failure:
        boxes = self.boxes
        self.meeting += opens
        failures, late = self._collect(call, opens)
        if isinstance(offer, Failure):
            failures[0] = offer
        if failures:
            return expanded(blame(failures))
        if late:
            return (absent if opens else silent)(late, call, boxes.timeout)
        if any(note.call != call for note in self._present.values()):
            return out_of_step({0: call} | {rank: note.call or call for rank, note in self._present.items()})
        boxes.discard_parts()
        offers = [offer, *(self._present[rank].offer for rank in self._answered)]
        return [boxes.unpack(payload) for payload in offers]  # type: ignore[arg-type]

    def _collect(self, call: Call, opens: bool) -> tuple[dict[int, Failure], list[int]]:
        """Wait until each rank has made its offer, broken off, or been silent for too long."""
        members, self._present = self._present, {}
        failures: dict[int, Failure] = {}
        late: list[int] = []
        awaited = set(self._answered)
        silence, reminder = _Silence(self.boxes.timeout, call.patient), Reminder(call)
        for waited in polls(self.boxes.size):
            for rank, note in self.boxes.notes(awaited).items():
                meeting = note.turn if opens else members[rank].meeting
                if note.offer is not None and note.turn > self._answered[rank] and note.meeting == meeting:
                    self._present[rank] = note
                    if isinstance(note.offer, Failure):
                        failures[rank] = note.offer
                elif not opens and note.finished >= meeting:
                    left = Failure(Code.REFUSED, f"left {call} early.", names_action=True)
                    failures[rank] = note.reason or left
                elif note.farewell is not None:
                    failures[rank] = gone(note.farewell, call)
                elif (self.meeting, rank) == self.lost or silence.exceeded(rank, note):
                    late.append(rank)
                else:
                    continue
                awaited.remove(rank)
            if not awaited:
                break
            if opens:
                reminder.consider(waited, awaited)
            self._waiting()
        return failures, late

    def answer(self, call: Call, answers: list[Answer] | Failure, opens: bool) -> Answer | Failure:
        self._reply(answers)
        return answers if isinstance(answers, Failure) else answers[0]

    def _reply(self, answers: list[Answer] | Failure, timeout: float | None = None) -> None:
        pack = cache(self.boxes.pack)  # an answer for many is stored once
        replies, failure = {}, compact(answers) if isinstance(answers, Failure) else None
        for rank, note in self._present.items():
            self._answered[rank] = note.turn
            if isinstance(answers, Failure):
                replies[rank] = Reply(note.turn, self.meeting, failure=failure)
            else:
                replies[rank] = Reply(
                    note.turn, self.meeting, (pack(answers[rank][0]), pack(answers[rank][1]))
                )
        self.boxes.reply(replies, timeout)

    def finish(self, reason: Failure | None, patient: bool) -> None:
        if reason is not None:
            # Ranks that wait for the answer which opens a meeting look at nothing but their replies.
            if any(note.turn > self._answered[rank] for rank, note in self._present.items()):
                self._reply(reason, FAREWELL_SECONDS)
            self.boxes.post(FAREWELL_SECONDS, finished=self.meeting, reason=compact(reason))
        if not patient:
            return
        # This process may host the store and exit next, so see that the others have their answers.
        unread = dict(self._present)
        for waited in polls(self.boxes.size):
            for rank, note in self.boxes.notes(unread).items():
                if note.turn > unread[rank].turn or note.offer is None:
                    del unread[rank]
            if not unread:
                self.boxes.discard_parts()
            if not unread or waited > min(self.boxes.timeout, 5):
                return


class _Silence:
    """Tells when a rank's note has stood still for the timeout, by this rank's clock alone."""

    def __init__(self, timeout: float, patient: bool) -> None:
        """If `patient`, a rank need not be in one of our calls: it is enough that its program runs."""
        self._timeout, self._patient = timeout, patient
        self._seen: dict[int, tuple[int, Deadline]] = {}

    def exceeded(self, rank: int, note: Note) -> bool:
        signs = note.beat + note.alive * self._patient
        if rank not in self._seen or self._seen[rank][0] != signs:
            self._seen[rank] = signs, Deadline(self._timeout)
        return self._seen[rank][1].passed
