"""Many ranks in one process: their messages go through the real planning, writing and commit code."""

import os

import torch
from msgspec.msgpack import decode, encode

from distckpt.catalog.finding import find
from distckpt.format import inventory
from distckpt.format.index import Sharing
from distckpt.format.manifest import FileEntry, part_name
from distckpt.format.placement import Duty, Inventory, Placement
from distckpt.format.reader import CheckpointReader
from distckpt.format.snapshot import Field, ItemSnapshot, Piece, Shards
from distckpt.format.writer import FILE_BYTES, CheckpointWriter
from distckpt.history import History, new_save_id
from distckpt.policy.retention import Retention
from distckpt.runtime.collector import collector_paused
from distckpt.storage import open_directory


def llama_70b():
    """The shapes of its parameters, by name."""
    width, inner, shared, words = 8192, 28672, 1024, 128256
    layer = {"q": (width, width), "k": (shared, width), "v": (shared, width), "o": (width, width)}
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer |= {"attention_norm": (width,), "mlp_norm": (width,)}
    layers = {f"layers.{at}.{name}.weight": shape for at in range(80) for name, shape in layer.items()}
    return {
        "embedding.weight": (words, width),
        **layers,
        "norm.weight": (width,),
        "head.weight": (words, width),
    }


def rows_of(shape, rank, ranks, device="cpu"):
    """A rank's rows, cut as FSDP2 cuts them. Each holds its own number."""
    count = -(-shape[0] // ranks)
    first, last = min(rank * count, shape[0]), min((rank + 1) * count, shape[0])
    if device == "meta":
        return Piece((first, *[0] * (len(shape) - 1)), torch.empty(last - first, *shape[1:], device=device))
    numbers = torch.arange(first, last, dtype=torch.float32).view(-1, *[1] * (len(shape) - 1))
    return Piece((first, *[0] * (len(shape) - 1)), numbers.expand(-1, *shape[1:]).contiguous())


class Job:
    """A model with AdamW. Only the data of the first layer's weights is real; other files are holes."""

    def __init__(self, root, shapes, ranks):
        self.storage, self.ranks, self.step = open_directory(root), ranks, 0
        self.name = f"{ranks} simulated ranks"
        self.history = History(self.storage, Retention(keep_last=1), 600, None)
        self.layer = {key: shape for key, shape in shapes.items() if key.startswith("layers.0.")}
        moments = {
            f"{key}.{slot}": shape for key, shape in shapes.items() for slot in ("exp_avg", "exp_avg_sq")
        }
        self.items = {"model": shapes, "optimizer": moments}
        snapshot = {
            name: ItemSnapshot("value", {key: Field({"tensor": key}, Sharing.WRAPPED) for key in keys})
            for name, keys in self.items.items()
        }
        self.values = [inventory.values(snapshot)] * ranks
        self.offers = [
            encode(inventory.inventory(self.tensors(rank, self.items, "meta"))) for rank in range(ranks)
        ]

    def tensors(self, rank, items, device):
        pieces = {shape: [rows_of(shape, rank, self.ranks, device)] for shape in set(items["model"].values())}
        shards = {
            shape: Shards(torch.float32, shape, each, Sharing.WRAPPED) for shape, each in pieces.items()
        }
        return {name: {key: shards[shape] for key, shape in shapes.items()} for name, shapes in items.items()}

    @collector_paused()  # as `save` is
    def plan(self):
        inventories = [decode(offer, type=Inventory) for offer in self.offers]
        self.placement, duties = Placement(self.ranks, balance=True).extended(inventories)
        self.duties = [encode(each) for each in duties]
        self.index = self.placement.index(self.values, gathered=False)

    def pretend_to_write(self):
        self.step += 1
        self.draft = self.history.begin(self.step, 0, new_save_id())
        self.draft.create(self.items)
        self.files = []
        for rank in range(self.ranks):
            duties = decode(self.duties[rank], type=list[Duty]) if rank < 4 else []
            duties = [self.within_layer(duty) for duty in duties if duty.item == "model"]
            self.files += self.writer(rank).write(
                inventory.owned(self.tensors(rank, {"model": self.layer}, "cpu"), duties) if duties else {}
            )
            # As many files, and as large, as a real rank would write.
            size = -(-self.placement.size_bytes // self.ranks)
            count = -(-size // FILE_BYTES) + 1
            for number in range(count):
                self.hole(
                    f"optimizer/{rank:05d}-{number:04d}-{self.draft.save_id}.safetensors", -(-size // count)
                )
            if not duties:
                self.hole(part_name(rank, self.draft.save_id), 300 * len(self.items["model"]), "0" * 16)

    def within_layer(self, duty):
        return Duty(duty.item, duty.offsets, encode([pair for pair in duty.names() if pair[0] in self.layer]))

    def hole(self, path, size, checksum=None):
        with open(self.storage.url(f"{self.draft.name}/{path}"), "wb") as file:
            file.truncate(size)
        self.files.append(FileEntry(path, size, checksum))

    def writer(self, rank):
        return CheckpointWriter(self.storage, self.draft.name, self.draft.save_id, rank)

    def commit(self):
        files = [*self.files, self.writer(0).write_index(self.index)]
        self.entry = self.history.commit(self.draft, self.step, {}, "sharded", self.ranks, files)

    def document_sizes(self):
        names = {"manifest": "manifest.json", "index": f"index-{self.draft.save_id}.json"}
        return {name: os.path.getsize(f"{self.entry.url}/{path}") for name, path in names.items()}

    def load_one_layer(self, rank=1):
        """As a rank of a slightly smaller job. Returns the bytes that it needs and those that it reads."""
        ranks = self.ranks - self.ranks // 42
        expected = {key: rows_of(shape, rank, ranks) for key, shape in self.layer.items()}
        targets = {key: [Piece(offsets, torch.zeros_like(data))] for key, (offsets, data) in expected.items()}
        reader = CheckpointReader(find(self.storage).open())
        reader.item("model")
        read, preadv = [], os.preadv

        def counting(descriptor, *arguments):
            count = preadv(descriptor, *arguments)
            read.append(count * os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"))
            return count

        os.preadv = counting
        try:
            reader.fill({"model": targets})
        finally:
            os.preadv = preadv
        assert all(torch.equal(targets[key][0].data, piece.data) for key, piece in expected.items())
        return sum(piece.data.nbytes for piece in expected.values()), sum(read)
