import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from distckpt import CheckpointError


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


def names(root):
    return sorted(path.name for path in root.iterdir())


@contextmanager
def fails(kind=CheckpointError):
    """Like pytest.raises, for the exact class, with a result that a rank can return."""
    seen, start = SimpleNamespace(), time.monotonic()
    with pytest.raises(kind) as caught:
        yield seen
    assert type(caught.value) is kind, repr(caught.value)
    seen.message, seen.seconds = str(caught.value), time.monotonic() - start


class Hooked:
    """State whose `state_dict` first calls whatever `hook` is set to."""

    hook = None

    def state_dict(self):
        if self.hook:
            self.hook()
        return {}

    def load_state_dict(self, state):
        pass


def raiser(error):
    def fail(*args, **kwargs):
        raise error

    return fail
