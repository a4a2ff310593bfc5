"""Two jobs on one root, and readers beside a job. One is held at each file operation while the other runs."""

import itertools
import shutil
import threading
from contextvars import ContextVar

import pytest

import distckpt
from distckpt import CheckpointNotFoundError, StepConflictError, StorageError
from distckpt.run import pruning
from distckpt.run.catalog import Catalog
from distckpt.storage import open_directory, posix
from tests.faults.job import Job, damaged_in, files_in, fill, leftovers, resumed
from tests.faults.operations import CHANGES, READS, At, watching

PHASES = ("mkdir", "create", "replace", "unlink", "scandir")
HELD = ContextVar("held")
"""Whose work this is, also on the threads that make its storage calls."""


class Held:
    """Runs `work` on a thread that stops ahead of one of its file operations, until `finish`."""

    def __init__(self, number, work):
        self._stopped, self._go, self.outcome = threading.Event(), threading.Event(), None
        self.at = At(number, lambda: (self._stopped.set(), self._go.wait()))
        self._thread = threading.Thread(target=self._run, args=(work,))

    def __call__(self, kind, path):
        if HELD.get(None) is self:
            self.at(kind, path)

    def _run(self, work):
        HELD.set(self)
        try:
            self.outcome = work()
        except Exception as error:
            self.outcome = error
        self._stopped.set()

    def start(self):
        self._thread.start()
        self._stopped.wait()

    def finish(self):
        self._go.set()
        self._thread.join()
        return self.outcome


def roots(root):
    """Copies of a root that holds step 1."""
    fill(root, [1])
    return (shutil.copytree(root, root.with_name(f"copy-{number}")) for number in itertools.count())


def version_in(path):
    return int(distckpt.read(path)["model"]["weight"][0, 0]) // 1000


def race(root, steps, numbers):
    """A runs to a point, B runs to a point, A finishes, B finishes. Returns which of them were held."""
    with Job(root, keep_last=1) as a, Job(root, keep_last=1) as b:
        assert (a.resume(), b.resume()) == (1, 1)
        jobs = [
            Held(numbers[0], lambda: a.commit(steps[0], 7)),
            Held(numbers[1], lambda: b.commit(steps[1], 8)),
        ]
        with watching(root, PHASES, lambda *operation: [job(*operation) for job in jobs]):
            for job in jobs:
                job.start()
            outcomes = [job.finish() for job in jobs]
        context = f"held at {[job.at.seen[job.at.number] for job in jobs if job.at.fired]}: {outcomes}"
        errors = [each for each in outcomes if isinstance(each, Exception)]
        assert errors and all(isinstance(error, StepConflictError) for error in errors), context
        assert not damaged_in(root), context
        for version, outcome in zip((7, 8), outcomes, strict=True):
            assert outcome in errors or version_in(outcome.path) == version, context
        step = b.resume()
        assert (step, version_in(root)) in [(1, 1), (steps[0], 7), (steps[1], 8)], context
        assert step > 1 or len(errors) == 2, context
        assert leftovers(root, [b.commit(9)]) == [], context
    return [job.at.fired for job in jobs]


each_pair_of_steps = pytest.mark.parametrize("steps", [(2, 2), (2, 3)], ids=["same step", "other step"])


@each_pair_of_steps
def test_a_job_that_saves_at_any_point_of_anothers_save_is_detected_and_nothing_is_lost(root, steps):
    copies = roots(root)
    count = next(n for n in itertools.count() if not race(next(copies), steps, (n, -1))[0])
    print(f"\ninterleavings: {count}")
    assert count > 30


@each_pair_of_steps
def test_two_jobs_that_are_both_under_way_are_detected_and_nothing_is_lost(root, steps):
    copies = roots(root)
    with Job(trial := next(copies), keep_last=1) as job:
        job.resume()
        with watching(trial, PHASES, alone := Held(-1, lambda: job.commit(2))):
            alone.start()
    kinds = [kind for kind, _ in alone.at.seen]
    commit = kinds.index("replace")
    points = [kinds.index("mkdir"), kinds.index("create"), commit // 2, commit, commit + 1, commit + 3]
    for numbers in itertools.product(points, points):
        race(next(copies), steps, numbers)
    print(f"\ninterleavings: {len(points) ** 2}")


@pytest.mark.parametrize("backwards", [False, True])
def test_a_sweep_and_the_commit_of_a_writer_taken_for_dead_never_both_succeed(root, monkeypatch, backwards):
    def in_order(directory, entries=posix.entries):
        return sorted(entries(directory), key=lambda entry: entry.name, reverse=backwards)

    monkeypatch.setattr(posix, "entries", in_order)  # a directory's own order is a matter of chance

    def attempt(root, number):
        with Job(root, keep_last=1) as job:
            job.resume()
            catalog = Catalog(open_directory(root, None))
            writer = Held(0, lambda: job.commit(2))
            sweeper = Held(number, lambda: pruning.remove(catalog, catalog.unsettled()))

            def hold(kind, path):
                sweeper(kind, path)
                if kind == "replace":
                    writer(kind, path)

            with watching(root, PHASES, hold):
                writer.start()
                catalog.refresh()
                sweeper.start()
                outcome = writer.finish()
                sweeper.finish()
        failed = isinstance(outcome, StepConflictError | StorageError)
        assert not damaged_in(root)
        assert resumed(root) == ((1, 1) if failed else (2, 2))
        return sweeper.at.fired and ("failed" if failed else "saved")

    results = itertools.takewhile(bool, map(attempt, roots(root), itertools.count()))
    assert set(results) == {"saved", "failed"}


READERS = {
    "list_checkpoints": lambda root, _: distckpt.list_checkpoints(root)[-1].step,
    "read": lambda root, _: version_in(root),
    "distckpt.load": lambda root, job: distckpt.load(root, {"model": job.model}) and job.model.version(),
    "load": lambda root, job: job.load("latest") and job.model.version(),
    "resume": lambda root, job: job.resume() and job.model.version(),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_gets_a_whole_checkpoint_wherever_a_save_and_prune_overtake_it(root, reader):
    with Job(root, keep_last=1) as writer:
        writer.commit(step := 1)
        for number in itertools.count():
            with (
                Job(root) as job,
                watching(root, READS, at := At(number, lambda s=step: writer.commit(s + 1))),
            ):
                got = READERS[reader](root, job)
            assert got in (step, step + at.fired)
            step += 1
            if not at.fired:
                break
    print(f"\nreads: {number}")
    assert number > 5


def test_readers_get_a_whole_checkpoint_and_change_nothing_at_any_point_of_a_save_and_prune(root):
    with Job(root, keep_last=1) as writer, Job(root) as job:
        writer.commit(1)
        got = []

        def read(kind, path):
            before = files_in(root)
            got.append({reader(root, job) for reader in READERS.values()})
            assert files_in(root) == before

        with watching(root, CHANGES, read):
            writer.commit(2)
    print(f"\nreads: {len(got) * len(READERS)}")
    assert [key for key, _ in itertools.groupby(got)] == [{1}, {2}]


def test_a_step_that_is_pruned_while_it_is_being_loaded_is_reported_as_gone_not_damaged(root):
    with Job(root, keep_last=1) as writer:
        writer.commit(1)
        with (
            Job(root) as job,
            watching(root / "step-00000001/model", ["open"], At(0, lambda: writer.commit(2))),
            pytest.raises(CheckpointNotFoundError, match="has no step 1"),
        ):
            job.load(1)


def test_a_job_whose_root_was_taken_over_keeps_failing_until_it_resumes(root):
    with Job(root, keep_last=1) as a:
        a.commit(1)
        with Job(root, keep_last=1) as b:
            b.commit(b.resume() + 1)
        before = files_in(root)
        for step in (2, 3):
            with pytest.raises(StepConflictError, match="another job has saved step 2"):
                a.commit(step)
        assert files_in(root) == before
        assert leftovers(root, [a.commit(a.resume() + 1)]) == []
