"""torch.save's format, written one tensor at a time. torch.save itself needs them all in memory.

The format is an uncompressed zip file: a pickle that names each tensor's storage, and a record for each.
The private torch names here are those that every such file holds, so torch cannot drop them.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import torch

from distckpt.convert.export.source import Feed
from distckpt.errors import UnsupportedValueError
from distckpt.format.datafile import BLOCK
from distckpt.format.memory import bytes_of, is_flat

_ALIGNMENT = 64
"""Of records, so that `torch.load(mmap=True)` gives aligned tensors."""

_STORAGES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex128: "ComplexDoubleStorage",
    torch.complex64: "ComplexFloatStorage",
}
"""Later dtypes have no storage class, and are rebuilt from bytes."""


class Archive:
    """One value, whose tensors are the feed's stand-ins."""

    def __init__(self, value: Any, feed: Feed) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, feed)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UnsupportedValueError(f"a value cannot be written in torch's format: {error}") from error
        self._tensors = pickler.tensors
        self.stand_ins = list(filter(feed.stands_in, self._tensors))
        """In the order in which `content` fetches them."""
        self._pickle, self._feed = buffer.getvalue(), feed

    def content(self) -> Iterator[bytes | memoryview]:
        sink = _Sink()
        with zipfile.ZipFile(cast(IO[bytes], sink), "w") as archive:
            for name, data in (("data.pkl", self._pickle), ("byteorder", b"little"), ("version", b"3\n")):
                yield from _record(archive, sink, name, memoryview(data))
            for number, tensor in enumerate(self._tensors):
                content = self._feed.fetch(tensor) if self._feed.stands_in(tensor) else tensor
                yield from _record(archive, sink, f"data/{number}", bytes_of(content))
        yield from sink.drain()


class _Storage(NamedTuple):
    tag: str
    kind: type
    record: str
    device: str
    length: int


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: IO[bytes], feed: Feed) -> None:
        super().__init__(buffer, protocol=2)
        self.tensors: list[torch.Tensor] = []
        self._feed = feed

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return tuple(value) if isinstance(value, _Storage) else None

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks once for each object, so tied tensors come back as one."""
        is_part = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_quantized
        if not (self._feed.stands_in(value) or (is_part and is_flat(value))):
            return NotImplemented
        record = str(len(self.tensors))
        self.tensors.append(value)
        view: tuple[Any, ...] = 0, tuple(value.shape), value.stride(), False, OrderedDict()
        if kind := _STORAGES.get(value.dtype):
            storage = _Storage("storage", getattr(torch, kind), record, "cpu", value.numel())
            return torch._utils._rebuild_tensor_v2, (storage, *view)
        storage = _Storage("storage", torch.UntypedStorage, record, "cpu", value.nbytes)
        return torch._utils._rebuild_tensor_v3, (storage, *view, value.dtype)


class _Sink:
    """Holds what zipfile writes until it is passed on. It cannot seek, so zipfile never goes back."""

    def __init__(self) -> None:
        self._buffers: list[bytes | memoryview] = []
        self._position = 0

    def write(self, data: bytes | memoryview) -> int:
        self._buffers.append(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass

    def drain(self) -> list[bytes | memoryview]:
        buffers, self._buffers = self._buffers, []
        return buffers


def _record(
    archive: zipfile.ZipFile, sink: _Sink, name: str, data: memoryview
) -> Iterator[bytes | memoryview]:
    info = zipfile.ZipInfo(f"archive/{name}")
    info.flag_bits = 8  # sizes and CRC follow the data
    large = len(data) > zipfile.ZIP64_LIMIT // 2
    padding = -(sink.tell() + len(info.FileHeader(large)) + 4) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as record:
        for start in range(0, len(data), BLOCK):
            record.write(data[start : start + BLOCK])
            yield from sink.drain()
    yield from sink.drain()
