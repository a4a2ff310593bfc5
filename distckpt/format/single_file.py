"""One object as the content of one file, in safetensors' or torch's format, made as it is written."""

import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import IO, Any, cast

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.datafile import BLOCK, RESERVED_NAME, Slot, dtype_name, file_code, header, widest_first
from distckpt.format.memory import stream
from distckpt.format.snapshot import TensorSpec
from distckpt.storage.base import Content


def safetensors_content(
    specs: Mapping[str, TensorSpec], fetch: Callable[[str], torch.Tensor]
) -> tuple[Content, int]:
    """The content and its size. Tensors are fetched by name, one at a time."""
    slots = [Slot(name, dtype_name(dtype), tuple(shape), ()) for name, (dtype, shape) in specs.items()]
    for slot in slots:
        if slot.name == RESERVED_NAME or file_code(slot.dtype, slot.sizes) is None:
            raise UnsupportedValueError(
                f"safetensors cannot hold {slot.name!r}, of dtype {slot.dtype}. "
                "Use a file name that ends in .pt."
            )
    slots.sort(key=widest_first)
    head = header(slots, sharding=False)

    def content() -> Iterator[bytes | memoryview]:
        yield head
        for slot in slots:
            for buffer in stream(fetch(slot.name)):
                yield from _blocks(buffer)

    return content, len(head) + sum(slot.size for slot in slots)


def torch_content(obj: object, check: Callable[[torch.Tensor], None]) -> Content:
    """What `torch.save` writes. It pushes bytes where storage pulls them, so it runs on a thread.

    `check` is shown every tensor, however deep in whatever object, and may refuse it.
    """

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, torch.Tensor):
                check(value)
            return NotImplemented

    pickling = SimpleNamespace(__name__="pickle", Pickler=Pickler)

    def content() -> Iterator[memoryview]:
        pipe = _Pipe()
        saver = threading.Thread(
            target=pipe.fill, args=(obj, pickling), name="distckpt-torch-save", daemon=True
        )
        saver.start()
        try:
            while isinstance(buffer := pipe.buffers.get(), memoryview):
                yield from _blocks(buffer)
                pipe.taken.release()
        finally:
            pipe.broken = True
            pipe.taken.release()
        saver.join()
        if isinstance(buffer, UnsupportedValueError):
            raise buffer
        if buffer is not None:
            raise UnsupportedValueError(f"torch.save cannot save this object: {buffer!r}") from buffer

    return content


class _Pipe:
    def __init__(self) -> None:
        self.buffers: queue.SimpleQueue[memoryview | Exception | None] = queue.SimpleQueue()
        self.taken = threading.Semaphore(0)
        self.broken = False

    def fill(self, obj: object, pickling: Any) -> None:
        try:
            torch.save(obj, cast(IO[bytes], self), pickle_module=pickling)
            self.buffers.put(None)
        except Exception as error:
            self.buffers.put(error)

    def write(self, data: bytes | memoryview) -> int:
        # With no reader the rest is dropped: an error here can abort the process from torch's destructor.
        if not self.broken:
            self.buffers.put(memoryview(data).cast("B"))
            self.taken.acquire()
        return len(data)

    def flush(self) -> None:
        pass


def _blocks(buffer: memoryview) -> Iterator[memoryview]:
    return (buffer[start : start + BLOCK] for start in range(0, len(buffer), BLOCK))
