"""Finding live objects that nothing of ours refers to."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """Every live instance of a class that is written in Python, and of its subclasses.

    `gc.get_objects` would also hold the tuples that other threads are still building, which fails them.
    """
    kinds: list[type] = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
