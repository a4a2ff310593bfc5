"""Where Lightning's training loaders stand, and the way back to there. `marks` says what a position is."""

import logging
from typing import Any

from distckpt.integrations.engine import has_workers
from distckpt.state.loaders import marks
from distckpt.state.loaders.marks import Mark
from distckpt.state.loaders.resumable import ResumableLoader
from distckpt.state.rng import host_state, set_host_state

logger = logging.getLogger("distckpt")


class DataPosition:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._mark: Mark = {}
        self._fetched_before = 0
        """What Lightning adds to its count of batches in a resumed epoch."""

    def note_setup(self) -> None:
        """Just before Lightning makes the first iterator of new loaders."""
        self._mark = marks.take(self._loaders(), mid_epoch=False) | {"first": True}

    def begin_epoch(self, plain: Any, fetcher: Any) -> None:
        """`plain` makes a new iterator, unless the first one is still unused."""
        mark, iterator = marks.take(self._loaders(), mid_epoch=False), self._loop._combined_loader._iterator
        plain(fetcher)
        if self._loop._combined_loader._iterator is not iterator:
            self._mark = mark
        self._mark["rng_at_first_batch"] = host_state()  # a sampler draws its seed only then
        self._fetched_before = self._loop.epoch_loop.batch_progress.current.ready

    def before_batch(self) -> None:
        # Lightning reads one batch ahead of a loader without a length, so a mark after the step is too late.
        if self._loop._data_fetcher.length is None and self._has_state():
            self._mark = marks.take(self._loaders(), mid_epoch=True)

    def end_epoch(self) -> None:
        """Lightning takes an epoch's batches by count, which leaves a `ResumableLoader` in that epoch."""
        taken = self._loop.epoch_loop.batch_progress.current.ready
        for loader in self._loaders():
            if (
                isinstance(loader, ResumableLoader)
                and taken == len(loader)
                and loader.state_dict()["position"]
            ):
                for _ in loader:
                    pass

    def state_dict(self, mid_epoch: bool) -> dict[str, Any]:
        fetcher = self._loop._data_fetcher
        fetched = fetcher.fetched - len(getattr(fetcher, "batches", ()))
        if not mid_epoch:
            mark, since = marks.take(self._loaders(), mid_epoch=False), 0
        elif self._has_state():
            mark, since = (
                self._mark if fetcher.length is None else marks.take(self._loaders(), mid_epoch=True),
                0,
            )
        else:
            mark, since = self._mark, fetched - self._fetched_before
        return {"mark": mark, "since": since, "fetched": fetched, **self._layout()}

    def return_between_epochs(self, saved: dict[str, Any]) -> None:
        marks.apply(self._loaders(), saved["mark"] if self.fits(saved) else self._portable(saved["mark"]))

    def return_mid_epoch(self, saved: dict[str, Any]) -> None:
        fetcher = self._loop._data_fetcher
        mark, since, fetched = (
            (saved["mark"], saved["since"], saved["fetched"]) if self.fits(saved) else self._rescaled(saved)
        )
        if mark.get("first"):  # persistent workers draw a seed only when they start
            self._loop._combined_loader.reset()
        marks.apply(self._loaders(), mark)
        set_host_state(mark["rng"])
        iter(fetcher)
        set_host_state(mark.get("rng_at_first_batch") or host_state())
        # A training_step that takes `dataloader_iter` draws its batches from what the fetcher gives.
        batches = fetcher if hasattr(fetcher, "batches") else next(fetcher)
        marks.pass_over(batches, since)
        self._mark, self._fetched_before = mark, fetched - since
        fetcher.fetched += self._fetched_before

    def validation(self) -> dict[str, Any]:
        loop = self._loop.epoch_loop.val_loop
        loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
        return {"workers": list(map(has_workers, loaders)), "made_in": loop._last_val_dl_reload_epoch}

    def return_validation(self, saved: dict[str, Any]) -> None:
        trainer, loop = self._trainer, self._loop.epoch_loop.val_loop
        if not (any(saved["workers"]) and trainer.enable_validation):
            return
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        loop._last_val_dl_reload_epoch = saved["made_in"]
        for loader, had_workers in zip(loop._combined_loader.flattened, saved["workers"], strict=False):
            if had_workers:
                iter(loader)

    def fits(self, saved: dict[str, Any]) -> bool:
        return all(saved[name] == value for name, value in self._layout().items())

    def _rescaled(self, saved: dict[str, Any]) -> tuple[Mark, int, int]:
        """On a new number of ranks, or with a new batch size: the same share of the epoch is done."""
        trainer, loader = self._trainer, self._loaders()[0]
        mark, progress = self._portable(saved["mark"]), self._loop.epoch_loop.batch_progress
        length, old = self._layout()["batches"], saved["batches"]
        if self._has_state() and (state := mark["loaders"][0]):
            left = -((state["position"] - state["length"]) // (loader.batch_size * trainer.world_size))
            done, since = max(len(loader) - left, 0), 0
        else:
            done = progress.current.ready * length // old if length and old else progress.current.ready
            done = since = done - done % trainer.accumulate_grad_batches
            logger.warning(
                "the number of ranks or of batches has changed, so this epoch goes on from batch %d, and "
                "some samples may be repeated or left out. distckpt.ResumableLoader avoids that.",
                done,
            )
        progress.current.reset()
        progress.current.increment_by(done)
        return mark, since, done

    def _portable(self, mark: Mark) -> Mark:
        """What of a mark means the same on another layout."""
        loaders = self._loaders()
        states = mark["loaders"] if len(mark["loaders"]) == len(loaders) else [None] * len(loaders)
        kept = [
            state if isinstance(loader, ResumableLoader) else None
            for loader, state in zip(loaders, states, strict=True)
        ]
        if any(new is not old for new, old in zip(kept, states, strict=True)):
            logger.warning(
                "the number of ranks or of batches has changed, so a loader's state is not restored."
            )
        return marks.take(loaders, mid_epoch=False) | {"loaders": kept}

    def _layout(self) -> dict[str, Any]:
        return {
            "world_size": self._trainer.world_size,
            "batches": self._loop._data_fetcher.length,
            **marks.layout(self._loaders()),
        }

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _has_state(self) -> bool:
        """With several loaders, Lightning keeps a part of the position to itself."""
        return list(map(marks.is_stateful, self._loaders())) == [True]
