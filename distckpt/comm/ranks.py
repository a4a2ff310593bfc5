"""Doing things on all ranks at once, so that what fails on one is raised on every one.

with ranks.meeting(Call("save", step)):
    with ranks.together("planning"):              # a phase, which ends in one exchange
        offers = ranks.gather(offer, Offer)       # rank 0 gets them all
        plan = ranks.broadcast(choose(offers) if ranks.leads else None, Plan)
"""

import enum
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, cast

import torch.distributed as dist
from msgspec.msgpack import decode, encode

from distckpt.comm.exchange import Answer, Exchange, Follower, Leader
from distckpt.comm.failures import ABANDONED, Call, blame, farewell
from distckpt.comm.group import Group, find_group
from distckpt.comm.store import FAREWELL_SECONDS, Mailboxes
from distckpt.errors import CheckpointError, Code, Failure, Outcome, RankTimeoutError
from distckpt.process.activity import Activity
from distckpt.process.bounded import BoundedStorage, StorageThreads
from distckpt.process.threads import Ticker, join
from distckpt.storage import Storage

T = TypeVar("T")
U = TypeVar("U")

_patient: set[threading.Thread] = set()
"""Threads that wait for busy ranks. No other channel calls them busy, or two could wait for ever."""


class _Abandoned(Exception):
    """Stops this rank's work, because another rank's has failed."""

    _failure = ABANDONED


class _Stage(enum.Enum):
    WORKING = enum.auto()
    GATHERED = enum.auto()
    ENDED = enum.auto()


class _Phase(NamedTuple):
    name: str
    call: Call
    opens: bool
    outcome: Outcome | None
    on_beat: Callable[[], None] | None


class Endpoint(Protocol):
    """This rank's end of a connection, and the thread that works on it."""

    thread: threading.Thread

    def close(self) -> None: ...


class Ranks:
    """This rank's channel to the others, for one thread at a time. Creating one is collective.

    Values cross as MessagePack, so each method takes the type to decode them as.
    """

    def __init__(self, group: Group, timeout: float, call: Call) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size, self.leads = group.rank, group.size, group.rank == 0
        self.link: Exchange | None = None
        if group.store is not None:
            boxes = Mailboxes(group.store, group.rank, group.size, timeout, call)
            self.link = (Leader if self.leads else Follower)(boxes, self.progress)
        self.call: Call | None = None
        """The call whose meeting is under way."""
        self.peers: dict[tuple[int, str], Endpoint] = {}
        """The transport's connections to the ranks that this one fetches from. They end with the meeting."""
        self.connecting = threading.Lock()
        self._opened = self._abandoned = False
        self._phase: _Phase | None = None
        self._stage = _Stage.ENDED
        self._beating = threading.Lock()
        self._next_beat, self.beat_seconds = 0.0, min(timeout / 8, max(0.25, self.size / 1000))
        self.storage_threads = StorageThreads(timeout)
        self._activity = Activity()
        self._heartbeat = Ticker(self._show_life, timeout / 8, "distckpt-heartbeat") if self.link else None

    def bounded(self, storage: Storage, progress: Callable[[], None] | None = None) -> Storage:
        """The storage under this channel's `timeout`. What it gets done counts as this rank's progress."""
        return BoundedStorage(storage, self.storage_threads).reporting_to(progress or self.progress)

    def flush(self) -> None:
        """Run the device work that is still pending, which other ranks may be waiting for."""
        if self.group.flush is not None:
            self.group.flush()

    @contextmanager
    def meeting(self, call: Call, *, wait: bool = True, confirm: bool = True) -> Iterator[None]:
        """Wait until all ranks have come to `call`. Phases run inside.

        Without `wait`, the first phase's exchange does that, so its work must need no other rank.
        Without `confirm`, rank 0 does not stay until the others have read their last answers.
        """
        self.call, self._opened = call, False
        self._activity.thread = threading.current_thread()
        try:
            if call.patient:
                _patient.add(self._activity.thread)
            if wait:
                with self.together("waiting for the other ranks"):
                    pass
            yield
        except BaseException as error:
            if self.link is not None:
                reason = Failure.of(error, f"calling {call}")
                reason = blame({0: reason}) if self.leads and reason.code is Code.UNEXPECTED else reason
                with suppress(RankTimeoutError):
                    self.link.boxes.raise_alarm(self.link.meeting)
                    self.link.finish(reason, patient=self.leads and isinstance(error, Exception))
            raise
        finally:
            self.call = None
            _patient.discard(self._activity.thread)
            if self.peers:
                close_all([self.peers.pop(key) for key in list(self.peers)])
        if confirm and self.link is not None:
            with suppress(RankTimeoutError):  # the call itself has succeeded
                self.link.finish(None, patient=True)

    @contextmanager
    def together(
        self,
        name: str,
        outcome: Outcome | None = None,
        *,
        checks_arguments: bool = False,
        on_beat: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """One phase: run the block on every rank, and leave it only when all have succeeded.

        The block may end in a `gather` and a `scatter`. A failure in it is given `outcome`. `on_beat` runs
        a few times a second while this rank makes progress or, on rank 0, waits for one that does.
        """
        assert self.call is not None
        call = replace(self.call, phase=name) if self._opened else self.call
        self._phase, self._stage = _Phase(name, call, not self._opened, outcome, on_beat), _Stage.WORKING
        self._opened, self._abandoned = True, False
        with outcome_on_failure(outcome):
            try:
                yield
                if self._stage is not _Stage.ENDED:
                    self.broadcast(None, None)
            except _Abandoned:
                self._fail(ABANDONED, None)
            except Exception as error:
                self._fail(Failure.of(error, name, in_arguments=checks_arguments), error)
            finally:
                self._phase = None

    def checking_arguments(self) -> AbstractContextManager[None]:
        """A phase in which a ValueError or a TypeError keeps its class."""
        return self.together("checking the arguments", checks_arguments=True)

    def gather(self, offer: T, kind: Any) -> list[T]:
        """Every rank's offer on rank 0. The others get an empty list, and do not wait."""
        if self.link is None:
            self._stage = _Stage.GATHERED
            return [offer]
        offers = self._offer(encode(offer))
        if isinstance(offers, Failure):
            self._answer(offers)
            raise offers.error()
        return [decode(each, type=kind) for each in offers]

    def scatter(self, each: Sequence[T], kind: Any, common: U | None, common_kind: Any) -> tuple[T, U]:
        """From rank 0, this rank's element of `each`, and `common`. Other ranks' arguments are ignored."""
        if self._stage is _Stage.WORKING:
            self.gather(None, None)
        if self.link is None:
            self._stage = _Stage.ENDED
            return each[0], cast(U, common)
        shared = encode(common)
        answer = self._answer([(encode(own), shared) for own in each] if self.leads else [])
        if isinstance(answer, Failure):
            raise answer.error()
        return decode(answer[0], type=kind), decode(answer[1], type=common_kind)

    def broadcast(self, value: T | None, kind: Any) -> T:
        """Rank 0's value, on all ranks."""
        return self.scatter([None] * (self.size if self.leads else 0), None, value, kind)[1]

    def decide(self, offer: T, kind: Any, choose: Callable[[list[T]], U], result_kind: Any = None) -> U:
        """Gather, have rank 0 choose from the offers, and broadcast its choice."""
        offers = self.gather(offer, kind)
        return self.broadcast(choose(offers) if self.leads else None, result_kind)

    def on_leader(
        self, name: str, work: Callable[[], T], kind: Any = None, outcome: Outcome | None = None
    ) -> T:
        """A whole phase, in which rank 0 runs `work`. All ranks get its result."""
        with self.together(name, outcome):
            return self.decide(None, None, lambda _: work(), kind)

    def progress(self) -> None:
        """Show the others that this rank is getting on. Call it often, from any thread that works in a phase.

        Raises, to cut the work short, once another rank has failed.
        """
        if (phase := self._phase) is None:
            return
        may_stop = self._stage is _Stage.WORKING and not phase.opens
        if time.monotonic() >= self._next_beat and self._beating.acquire(blocking=False):
            try:
                self._next_beat = time.monotonic() + self.beat_seconds
                if self.link is not None:
                    self.link.boxes.post()
                    self._abandoned = may_stop and self.link.boxes.alarmed(self.link.meeting)
                if phase.on_beat is not None:
                    phase.on_beat()
            finally:
                self._beating.release()
        if self._abandoned and may_stop:
            raise _Abandoned

    def _show_life(self) -> None:
        """Tell the others that this rank is busy, unless it may well be waiting for them."""
        link, in_a_call = self.link, self.call is not None
        if link is None or (not in_a_call and self._activity.thread in _patient):
            return
        with suppress(RankTimeoutError):  # the rank's own thread finds the store gone too, and says so
            if self._activity.is_busy(lambda: in_a_call and link.boxes.alarmed(link.meeting)):
                link.boxes.show_life(in_a_call)

    def close(self, error: BaseException | None = None) -> None:
        """Leave for good. Ranks that wait for this one, now or later, fail at once."""
        self.storage_threads.close()
        link, self.link = self.link, None
        if link is None or self._heartbeat is None:
            return
        self._heartbeat.close()
        with suppress(RankTimeoutError):
            if error is None:
                link.finish(None, patient=True)
            link.boxes.close(farewell(error), patient=error is None)
        link.boxes.client.close()

    def _offer(self, offer: bytes | Failure) -> list[bytes] | Failure:
        phase = self._phase
        assert self.link is not None and phase is not None
        self._stage = _Stage.ENDED  # if the store fails, there is no one left to tell
        offers = self.link.offer(phase.call, offer, phase.opens)
        self._stage = _Stage.GATHERED
        # Rank 0 knows where a failure leaves the call. A rank that broke off could only guess.
        return replace(offers, outcome=phase.outcome) if isinstance(offers, Failure) else offers

    def _answer(self, answers: list[Answer] | Failure) -> Answer | Failure:
        phase = self._phase
        assert self.link is not None and phase is not None
        self._stage = _Stage.ENDED
        return self.link.answer(phase.call, answers, phase.opens)

    def _fail(self, failure: Failure, error: Exception | None) -> NoReturn:
        """End the phase with this rank's failure, and raise the one that all ranks are given."""
        phase = self._phase
        assert phase is not None
        shared: Answer | Failure = failure
        if self.link is not None and self._stage is _Stage.WORKING:
            if error is not None and not phase.opens:
                self.link.boxes.raise_alarm(self.link.meeting)
            blamed = self._offer(failure)
            shared = self._answer(blamed if isinstance(blamed, Failure) else [])
        elif self.link is not None and self._stage is _Stage.GATHERED and self.leads:
            with outcome_on_failure(failure.outcome):  # the store may have gone as well
                shared = self._answer(replace(blame({0: failure}), outcome=failure.outcome or phase.outcome))
        assert isinstance(shared, Failure)
        _raise_instead(shared, error)


def close_all(peers: Sequence[Endpoint]) -> None:
    """A thread that is stuck in a call is left behind, with no connection to write through."""
    for peer in peers:
        peer.close()
    give_up = time.monotonic() + FAREWELL_SECONDS
    for peer in peers:
        join(peer.thread, max(0, give_up - time.monotonic()))


@contextmanager
def outcome_on_failure(outcome: Outcome | None) -> Iterator[None]:
    """Give an error that does not yet say what is safe this outcome."""
    try:
        yield
    except CheckpointError as error:
        if outcome is None or (failure := Failure.of(error)).outcome is not None:
            raise
        _raise_instead(replace(failure, outcome=outcome), error)


def _raise_instead(failure: Failure, error: Exception | None) -> NoReturn:
    """Another's error stays as the cause. One of ours is replaced, so that its text is not shown twice."""
    if not isinstance(error, CheckpointError):
        raise failure.error() from error
    raise failure.error().with_traceback(error.__traceback__) from error.__cause__


@contextmanager
def connected(
    call: Call, process_group: dist.ProcessGroup | None, distributed: bool, timeout: float
) -> Iterator[Ranks]:
    """A channel for the length of one call."""
    group = find_group(process_group, distributed, timeout)
    if group.flush is not None:
        group.flush()
    ranks = Ranks(group, timeout, call)
    try:
        yield ranks
    finally:
        ranks.close()


def each_item(doing: str, items: Mapping[str, T], work: Callable[[str, T], U]) -> dict[str, U]:
    """Work on every item, and raise the first error only then: later items may run collectives."""
    results = {}
    errors: list[tuple[str, Exception]] = []
    for name, item in items.items():
        try:
            results[name] = work(name, item)
        except Exception as error:
            errors.append((name, error))
    for name, first in errors:
        _raise_instead(Failure.of(first, f"{doing} {name!r}"), first)
    return results
