"""Power is cut after each file operation, and what was not synced survives or not, in any combination."""

import itertools
import os
import shutil
import signal
from ast import literal_eval
from collections import defaultdict

import pytest
import torch.distributed as dist

import distckpt
from distckpt.run import pruning
from distckpt.run.catalog import Catalog, markers_in
from distckpt.run.history import Timeline
from distckpt.run.retention import Retention
from distckpt.storage import open_directory
from tests.faults.job import FORMATS, Job, damaged_in
from tests.faults.operations import At, in_a_fork, watching
from tests.support.ranks import run_ranks
from tests.support.stores import intercept, path_of


def record(monkeypatch, top, log):
    """Append each successful change below `top` to a file that all ranks share."""

    def note(name, describe):
        def call(real, target, *args, **kwargs):
            path = os.path.relpath(path_of(target), top)
            result = real(target, *args, **kwargs)
            if event := describe(path, target, *args):
                with open(log, "a") as file:
                    file.write(f"{event!r}\n")
            return result

        intercept(monkeypatch, name, top, call)

    note("mkdir", lambda path, *_: ("mkdir", path))
    note("open", lambda path, _, flags, *__: flags & os.O_CREAT and ("create", path))
    note("write", lambda path, _, data: ("write", path, bytes(data)))
    note("fsync", lambda path, *_: ("fsync", path))
    for name in ("unlink", "rmdir"):
        note(name, lambda path, *_: ("remove", path))
    for name in ("replace", "link"):
        note(name, lambda path, _, new, name=name: (name, path, os.path.relpath(new, top)))


class Disk:
    """Promises only what POSIX does: fsync keeps a file's bytes, or a directory's own entries."""

    def __init__(self):
        self.nodes = {".": 0}
        self.content, self.synced_content = {}, {}
        self.synced_entries = {0: {}}
        self.unsynced = defaultdict(list)
        """By directory: changes to its entries, each of which lands whole or not at all."""
        self._numbers = itertools.count(1)

    def apply(self, kind, path, argument=None):
        if kind == "write":
            self.content[self.nodes[path]] += argument
        elif kind == "fsync" and (node := self.nodes[path]) in self.content:
            self.synced_content[node] = self.content[node]
        elif kind == "fsync":
            for change in self.unsynced.pop(node, ()):
                self.synced_entries[node] |= change
        elif kind == "mkdir":
            self.synced_entries[node := next(self._numbers)] = {}
            self._change({path: node})
        elif kind == "create":
            self.content[node := next(self._numbers)] = b""
            self._change({path: node})
        elif kind == "remove":
            self._change({path: None})
        else:
            self._change({argument: self.nodes[path]} | ({path: None} if kind == "replace" else {}))

    def _change(self, nodes):
        self.nodes |= nodes
        (parent,) = {os.path.dirname(path) or "." for path in nodes}
        self.unsynced[self.nodes[parent]].append({os.path.basename(path): n for path, n in nodes.items()})

    def futures(self):
        """What may be there after a cut: nothing unsynced, all, each thing alone, and all but each."""
        doubts = [(node, n) for node, changes in self.unsynced.items() for n in range(len(changes))]
        doubts += [node for node, data in self.content.items() if self.synced_content.get(node, b"") != data]
        choices = [set(), set(doubts)]
        choices += [{doubt} for doubt in doubts] + [set(doubts) - {doubt} for doubt in doubts]
        return {frozenset(self._tree(0, "", landed)) for landed in choices}

    def _tree(self, directory, prefix, landed):
        entries = dict(self.synced_entries[directory])
        for number, change in enumerate(self.unsynced.get(directory, ())):
            entries |= change if (directory, number) in landed else {}
        for name, node in entries.items():
            if node in self.content:
                yield (
                    prefix + name,
                    self.content[node] if node in landed else self.synced_content.get(node, b""),
                )
            elif node is not None:
                yield prefix + name, None
                yield from self._tree(node, f"{prefix}{name}/", landed)


class Inspector:
    """Puts a future on the real disk, and asks distckpt what it holds."""

    def __init__(self, place):
        self.place, self.verdicts = place, {}
        self._present = frozenset()
        place.mkdir()

    def version_in(self, future):
        """Of the newest checkpoint, read whole: 0 for none, and None if anything is damaged."""
        if future not in self.verdicts:
            for path, data in sorted(self._present - future, reverse=True):
                (os.rmdir if data is None else os.unlink)(self.place / path)
            for path, data in sorted(future - self._present):
                (self.place / path).mkdir() if data is None else (self.place / path).write_bytes(data)
            self._present, self.verdicts[future] = future, self._look(self.place / "run")
        return self.verdicts[future]

    def _look(self, root):
        try:
            versions = [
                int(distckpt.read(each.path)["model"]["weight"][0, 0]) // 1000
                for each in (distckpt.list_checkpoints(root) if root.exists() else ())
            ]
        except distckpt.CorruptCheckpointError:
            return None
        return None if damaged_in(root) else max(versions, default=0)


def first_loss(events, inspector, start=0):
    """The first cut after which the newest checkpoint is neither the last one promised nor the next."""
    disk, promised = Disk(), 0
    for number, event in enumerate(events):
        if event[0] == "returned":
            promised = event[1]
        else:
            disk.apply(*event)
        for future in disk.futures() if number >= start else ():
            if inspector.version_in(future) not in (promised, promised + 1):
                return f"after {event[:2]}, with {promised} promised: {sorted(dict(future))}"
    return None


@pytest.fixture
def top(tmp_path):
    (top := tmp_path.resolve() / "top").mkdir()
    return top


def events_in(log):
    return [literal_eval(line) for line in log.read_text().splitlines()]


def promise(log, version):
    with log.open("a") as file:
        file.write(f"{('returned', version)!r}\n")


@pytest.mark.parametrize("format", FORMATS)
def test_a_power_cut_loses_nothing_that_was_saved_and_each_kind_of_fsync_is_needed(top, format):
    log = top.with_name("log")

    def run(rank):
        record(pytest.MonkeyPatch(), top, log)
        with Job(top / "run", format=format, keep_last=1, reuse_unchanged=format == "full") as job:
            for version, step in enumerate([1, 2, 2], 1):
                job.commit(step, version)
                promise(log, version)
                dist.barrier()

    run_ranks(2, run)
    events, inspector = events_in(log), Inspector(top.with_name("cut"))
    assert first_loss(events, inspector) is None
    print(f"\npower cuts: {len(inspector.verdicts)} states after {len(events)} operations")

    groups = fsyncs_that_stand_in_for_each_other(events)
    for (path, _), numbers in groups.items():
        rest = [event for number, event in enumerate(events) if number not in numbers]
        start = numbers[0]
        if not is_checkpoint(path):  # it shows soonest once the save has returned
            start = next(n for n in range(start, len(rest)) if rest[n][0] == "returned")
        assert first_loss(rest, inspector, start), (
            f"nothing needs {path} synced after {events[start - 1][:2]}"
        )
    print(f"fsyncs shown to be needed: {len(groups)}")


def is_checkpoint(path):
    return os.path.dirname(path) == "run"


def fsyncs_that_stand_in_for_each_other(events):
    """Those of one file or folder in one save; of a checkpoint's directory, those between two phases."""
    groups, phase, phases, saves = defaultdict(list), None, 0, 0
    for number, (kind, path, *rest) in enumerate(events):
        if kind == "returned":
            saves = path
        elif "probe" in path or kind in ("write", "mkdir"):
            continue
        elif kind == "fsync" and not markers_in([os.path.basename(path)]):
            groups[path, phases if is_checkpoint(path) else saves].append(number)
        elif kind != "fsync":
            name = os.path.basename(rest[0] if rest else path)
            now = kind == "remove", name == "manifest.json", bool(markers_in([name]))
            phase, phases = now, phases + (now != phase)
    return groups


def test_a_power_cut_after_a_kill_and_a_prune_loses_nothing(top):
    """What the killed job did last may not be on the disk yet, though the next process sees it."""
    log, root, inspector = top.with_name("log"), top / "run", Inspector(top.with_name("cut"))

    def save_and_die(number):
        record(pytest.MonkeyPatch(), top, log)
        job = Job(root, keep_last=1)
        job.commit(1)
        promise(log, 1)
        fuse = At(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with watching(
            root, ["replace", "fsync"], lambda *op: (fuse.seen or op[0] == "replace") and fuse(*op)
        ):
            return job.commit(2)

    for number in itertools.count():
        if in_a_fork(save_and_die, number) == 0:
            break
        start = len(events_in(log))
        with pytest.MonkeyPatch.context() as patch:
            record(patch, top, log)
            (catalog := Catalog(open_directory(root, None))).survey()
            doomed = pruning.plan(
                catalog, Retention(1), lambda c=catalog: Timeline(c.entries.values())
            ).doomed
            pruning.remove(catalog, {*doomed, *pruning.abandoned(catalog, 2)})
        assert len(os.listdir(root)) == 1
        assert first_loss(events_in(log), inspector, start) is None
        shutil.rmtree(root)
        log.unlink()
    assert number > 4
