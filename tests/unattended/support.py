"""A state that tells which step it is, and ways to hold up or break a directory."""

import errno
import threading
import time
from pathlib import Path

import torch

from distckpt import CheckpointManager, list_checkpoints
from tests.support.stores import intercept, refusal


class Run:
    """A manager over one tensor, which `save` fills with the step unless told otherwise."""

    def __init__(self, root, extra=(), **options):
        self.weights = torch.full((64,), -1.0)
        self.manager = CheckpointManager(root, {"weights": self.weights, **dict(extra)}, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return self.manager.__exit__(*error)

    def __getattr__(self, name):
        return getattr(self.manager, name)

    @property
    def value(self):
        (value,) = self.weights.unique().tolist()
        return value

    def save(self, step, value=None, **metrics):
        self.weights.fill_(step if value is None else value)
        return self.manager.save(step, metrics)

    def step(self, step, metrics=None):
        self.weights.fill_(step)
        return self.manager.maybe_save(step, metrics)

    def saves_among(self, steps):
        return [step for step in steps if self.step(step)]


class Hook:
    """An item that runs `action` in the middle of every save."""

    def __init__(self, action):
        self.action = action

    def state_dict(self):
        self.action()
        return {}

    def load_state_dict(self, state):
        pass


class Gate:
    """Holds up the creation of checkpoint directories below `directory` until it is opened."""

    def __init__(self, monkeypatch, directory):
        self.reached, self.opened, self.passed = threading.Event(), threading.Event(), []
        intercept(monkeypatch, "mkdir", directory, self._enter)

    def _enter(self, real, path, *args, **kwargs):
        if (name := Path(path).name).startswith("step-"):
            self.reached.set()
            assert self.opened.wait(60)
            self.passed.append(name)
        return real(path, *args, **kwargs)

    def open_soon(self, seconds=0.3):
        timer = threading.Timer(seconds, self.opened.set)
        timer.daemon = True  # or it would hold up an exit that the test is about
        timer.start()


class Outage:
    """Makes everything below `directory` fail while `on`, as a mount does whose server is away."""

    def __init__(self, monkeypatch, directory, on=False):
        self.on = on
        for name in ("stat", "lstat", "scandir", "open", "mkdir"):
            intercept(monkeypatch, name, directory, self._call)

    def _call(self, real, *args, **kwargs):
        return refusal(errno.ENOTCONN)(real) if self.on else real(*args, **kwargs)


def steps_in(root, options=None):
    return [each.step for each in list_checkpoints(root, storage_options=options)]


def names_in(root):
    return sorted(path.name for path in Path(root).iterdir())


def flip_a_byte(directory):
    (file,) = Path(directory).glob("weights/*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result
