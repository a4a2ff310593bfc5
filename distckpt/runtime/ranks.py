"""Doing things on all ranks at once, so that what fails on one is raised on every one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch.distributed as dist
from msgspec.msgpack import decode, encode

from distckpt.errors import CheckpointError, RankTimeoutError
from distckpt.runtime.exchange import Exchange, Follower, Leader
from distckpt.runtime.failure import ABANDONED, Failure, blame, timed_out
from distckpt.runtime.group import Group, find_group
from distckpt.runtime.mailboxes import EVERY_RANK, Mailboxes

Offer = TypeVar("Offer")
Result = TypeVar("Result")


class _Abandoned(Exception):
    """Stops this rank's work, because another rank's has failed."""


class Ranks:
    """This rank's channel to the others, for one thread at a time. Creating one is collective.

    Values cross as MessagePack, so each method takes the types to decode them as.
    """

    def __init__(self, group: Group, timeout: float, call: str) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size, self.leads = group.rank, group.size, group.rank == 0
        self.on_beat: Callable[[], None] = lambda: None
        """Runs a few times a second while this rank works or, on rank 0, waits for one that does."""
        self.link: Exchange | None = None
        if group.size > 1:
            self.link = (Leader if self.leads else Follower)(Mailboxes(group, timeout, call), self.progress)
        self._call = call
        self._working = False
        self._abandoned = False
        self._beating = threading.Lock()
        self._next_beat = 0.0

    @contextmanager
    def meeting(self, call: str) -> Iterator[None]:
        """Wait until all ranks have come to `call`. All other methods but `poll` are used inside."""
        with self._attending(call, confirm=True):
            self._exchange(call, None, None, lambda _: [None] * self.size, None, opens=True)
            yield

    def poll(
        self, call: str, offer: Offer, choose: Callable[[list[Offer]], Result], types: tuple[Any, Any]
    ) -> Result:
        """A whole meeting in a single exchange, cheap enough for every training step."""
        with self._attending(call, confirm=False):
            result: Result = self._exchange(
                call, offer, types[0], lambda offers: [choose(offers)] * self.size, types[1], opens=True
            )
            return result

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Run the block on every rank, and leave it only when all have succeeded."""
        error = None
        try:
            with self._work():
                yield
        except Exception as caught:
            error = caught
        self._exchange(doing, None, None, lambda _: [None] * self.size, None, error=error)

    def scatter(
        self,
        doing: str,
        work: Callable[[], Offer],
        choose: Callable[[list[Offer]], Sequence[Result]],
        types: tuple[Any, Any],
    ) -> Result:
        """Run `work` on every rank; from what they return, rank 0 chooses a result for each."""
        offer, error = None, None
        try:
            with self._work():
                offer = work()
        except Exception as caught:
            error = caught
        result: Result = self._exchange(doing, offer, types[0], choose, types[1], error=error)
        return result

    def decide(
        self,
        doing: str,
        work: Callable[[], Offer],
        choose: Callable[[list[Offer]], Result],
        types: tuple[Any, Any],
    ) -> Result:
        """Like `scatter`, with one result for all."""
        return self.scatter(doing, work, lambda offers: [choose(offers)] * self.size, types)

    def on_leader(self, doing: str, work: Callable[[], Result], result_type: Any = None) -> Result:
        """Run `work` on rank 0 and return its result on all."""
        return self.decide(doing, lambda: None, lambda _: work(), (None, result_type))

    def progress(self) -> None:
        """Show the others that this rank is getting on. Call it often, from any thread that works.

        Raises, to cut the work short, once another rank has failed.
        """
        if time.monotonic() >= self._next_beat and self._beating.acquire(blocking=False):
            try:
                self._next_beat = time.monotonic() + min(self.timeout / 8, max(0.25, self.size / 1000))
                if self.link is not None:
                    self.link.boxes.post()
                    self._abandoned = self._working and self.link.boxes.alarmed(self.link.meeting)
                self.on_beat()
            finally:
                self._beating.release()
        if self._abandoned and self._working:
            raise _Abandoned

    def close(self, error: BaseException | None = None) -> None:
        """Leave for good. Ranks that wait for this one, now or later, fail at once."""
        link, self.link = self.link, None
        if link is None:
            return
        with suppress(RankTimeoutError):
            if error is None:
                link.finish(None, patient=True)
                farewell = timed_out(f"it has closed its manager. {EVERY_RANK}")
            else:
                farewell = Failure("CheckpointError", f"it {Failure.of(error, 'training').message}")
            link.boxes.close(farewell, patient=error is None)
        link.boxes.line.close()

    @contextmanager
    def _attending(self, call: str, confirm: bool) -> Iterator[None]:
        self._call = call
        try:
            yield
        except BaseException as error:
            if self.link is not None:
                reason = Failure.of(error, f"calling {call}")
                shared = isinstance(error, CheckpointError)
                if shared:  # the lines after the cause tell how things stand on this rank
                    reason = Failure(reason.kind, reason.message.partition("\n")[0])
                with suppress(RankTimeoutError):
                    self.link.boxes.raise_alarm(self.link.meeting)
                    reason = blame({0: reason}) if self.leads and not shared else reason
                    self.link.finish(reason, patient=self.leads and isinstance(error, Exception))
            raise
        if confirm and self.link is not None:
            with suppress(RankTimeoutError):  # the call itself has succeeded
                self.link.finish(None, patient=True)

    @contextmanager
    def _work(self) -> Iterator[None]:
        self._working, self._abandoned = True, False
        try:
            yield
        finally:
            self._working = False

    def _exchange(
        self,
        doing: str,
        offer: Any,
        offer_type: Any,
        choose: Callable[[list[Any]], Sequence[Any]],
        result_type: Any,
        *,
        error: Exception | None = None,
        opens: bool = False,
    ) -> Any:
        if self.link is None:
            return _alone(doing, offer, choose, error)

        def answer(offers: list[bytes]) -> list[bytes] | Failure:
            nonlocal error
            try:
                results = choose([decode(each, type=offer_type) for each in offers])
                encoded = {id(result): result for result in results}
                encoded = {key: encode(result) for key, result in encoded.items()}
                return [encoded[id(result)] for result in results]
            except Exception as caught:
                error = caught
                return blame({0: Failure.of(caught, doing)})

        payload: bytes | Failure = b""
        if error is None:
            try:
                payload = encode(offer)
            except UnicodeEncodeError as caught:
                error = caught
        if isinstance(error, _Abandoned):
            payload, error = ABANDONED, None
        elif error is not None:
            self.link.boxes.raise_alarm(self.link.meeting)
            payload = Failure.of(error, doing)
        outcome = self.link.exchange(doing if opens else f"{self._call}, {doing}", payload, answer, opens)
        if isinstance(outcome, Failure):
            raise outcome.error() from error
        return decode(outcome, type=result_type)


@contextmanager
def connected(
    call: str, process_group: dist.ProcessGroup | None, distributed: bool, timeout: float
) -> Iterator[Ranks]:
    """A channel for the length of one call."""
    group = find_group(process_group, distributed, timeout)
    group.flush()
    ranks = Ranks(group, timeout, call)
    try:
        yield ranks
    finally:
        ranks.close()


def each_item(
    doing: str, items: Mapping[str, Offer], work: Callable[[str, Offer], Result]
) -> dict[str, Result]:
    """Work on every item, and raise the first error only then: later items may run collectives."""
    results = {}
    errors: list[tuple[str, Exception]] = []
    for name, item in items.items():
        try:
            results[name] = work(name, item)
        except Exception as error:
            errors.append((name, error))
    for name, first in errors:
        if isinstance(first, CheckpointError):
            raise first
        raise Failure.of(first, f"{doing} {name!r}").error() from first
    return results


def _alone(
    doing: str, offer: Any, choose: Callable[[list[Any]], Sequence[Any]], error: Exception | None
) -> Any:
    try:
        if error is not None:
            raise error
        return choose([offer])[0]
    except Exception as caught:
        shared = Failure.of(caught, doing).error()
        if type(shared) is type(caught):
            raise
        raise shared from caught
