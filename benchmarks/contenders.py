"""Each way to save and load, from live objects to live objects, through its public calls."""

import os
import shutil
from itertools import count

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.measuring import barrier, rank
from benchmarks.workload import local_tensors
from distckpt import CheckpointManager
from distckpt.format.memory import bytes_of


class Contender:
    name = ""
    is_slow = False

    def __init__(self, state, place, options=None):
        self.state, self.options = state, options or {}
        self.model, self.optimizer = state.get("model"), state.get("optimizer")
        self.root = f"{place}/{''.join(filter(str.isalnum, self.name))}"
        self.path = f"{self.root}/checkpoint"
        self.open()

    def open(self):
        pass

    def finish(self):
        """Wait for background work."""

    def clear(self):
        """Make way for the next save, outside the timing: no one is charged for deleting."""
        barrier()
        if rank() == 0 and "://" in self.root:
            files = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
            if found := files.find(self.root):
                files.rm(found)
        elif rank() == 0:
            shutil.rmtree(self.root, ignore_errors=True)
            os.makedirs(self.root)
            os.sync()
        barrier()


class Ours(Contender):
    name = "distckpt"

    def __init__(self, state, place, options=None, name=name, **settings):
        self.name, self.settings, self.steps = name, settings, count(1)
        super().__init__(state, place, options)

    def open(self):
        self.manager = CheckpointManager(self.root, self.state, storage_options=self.options, **self.settings)

    def save(self):
        self.manager.save(next(self.steps))

    def load(self):
        assert self.manager.resume()

    def finish(self):
        self.manager.wait()


class Plain(Contender):
    """The limit: each rank's tensor memory into one file, with synced, with no format and no checksum."""

    name = "plain write or read"

    def open(self):
        self.buffers = [bytes_of(tensor) for tensor in local_tensors(self.state)]

    def save(self):
        with open(f"{self.path}-{rank()}", "wb", buffering=0) as file:
            for buffer in self.buffers:
                assert file.write(buffer) == len(buffer)
            os.fsync(file.fileno())

    def load(self):
        with open(f"{self.path}-{rank()}", "rb", buffering=0) as file:
            for buffer in self.buffers:
                assert file.readinto(buffer) == len(buffer)


class Copy(Contender):
    """The limit of an async save's pause."""

    name = "one memory copy"

    def open(self):
        self.pairs = [(torch.zeros_like(tensor), tensor) for tensor in local_tensors(self.state)]

    def save(self):
        for buffer, tensor in self.pairs:
            buffer.copy_(tensor)


class TorchSave(Contender):
    name = "torch.save with fsync"

    def save(self):
        if rank() == 0:
            with open(self.path, "wb") as file:
                torch.save({name: each.state_dict() for name, each in self.state.items()}, file)
                file.flush()
                os.fsync(file.fileno())

    def load(self):
        for name, saved in torch.load(self.path).items():
            self.state[name].load_state_dict(saved)


class Safetensors(Contender):
    """A file of bare shards for each rank, which no other layout could load."""

    name = "safetensors"

    def shards(self):
        return {str(number): tensor for number, tensor in enumerate(local_tensors(self.state))}

    def save(self):
        save_file(self.shards(), f"{self.path}-{rank()}")

    def load(self):
        saved = load_file(f"{self.path}-{rank()}")
        for key, tensor in self.shards().items():
            tensor.copy_(saved[key])


class TorchSnapshot(Safetensors):
    """Its only release knows no DTensor, so it gets bare shards too."""

    name = "TorchSnapshot"

    def open(self):
        import torchsnapshot

        self.library = torchsnapshot

    def save(self):
        self.library.Snapshot.take(self.path, {"shards": self.library.StateDict(self.shards())})

    def load(self):
        self.library.Snapshot(self.path).restore({"shards": self.library.StateDict(self.shards())})


class Dcp(Contender):
    name = "DCP"
    is_slow = True

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def writer(self):
        return dcp.FileSystemWriter(self.path)

    def reader(self):
        return dcp.FileSystemReader(self.path)

    def save(self):
        dcp.save(self.state_dict(), storage_writer=self.writer())

    def load(self):
        saved = self.state_dict()
        dcp.load(saved, storage_reader=self.reader())
        self.restore(saved)

    def restore(self, saved):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )


class DcpThreads(Dcp):
    name = "DCP, 4 threads"

    def writer(self):
        return dcp.FileSystemWriter(self.path, thread_count=4)


class DcpS3(Dcp):
    name = "DCP over s3fs"

    def writer(self):
        return FsspecWriter(self.path, sync_files=False, **self.options)

    def reader(self):
        return FsspecReader(self.path, **self.options)

    def clear(self):
        super().clear()
        fsspec.filesystem("s3", **self.options).invalidate_cache()


class DcpAsync(Dcp):
    name = "DCP async_save"
    stager = None

    def open(self):
        self.group = dist.new_group(backend="gloo")

    def save(self):
        self.pending = dcp.async_save(
            self.state_dict(),
            storage_writer=self.writer(),
            process_group=self.group,
            async_stager=self.stager,
        )

    def finish(self):
        getattr(self.pending, "upload_completion", self.pending).result()


class DcpStager(DcpAsync):
    name = "DCP async_save, reused stager"

    def open(self):
        super().open()
        self.stager = DefaultStager(StagingOptions(False, False, False, False))


class Accelerate(Contender):
    name = "accelerate save_state (no fsync)"

    def open(self):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True)
        self.accelerator.prepare(self.model, self.optimizer)

    def save(self):
        self.accelerator.save_state(self.path)

    def load(self):
        self.accelerator.load_state(self.path)


class TorchCheckpointing(Dcp):
    name = "torch_checkpointing"

    def open(self):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(
            use_direct_io=False
        )  # its O_DIRECT fails on ext4
        self.manager = config.build()

    def save(self):
        self.manager.save(self.path, self.state_dict())

    def load(self):
        self.restore(self.manager.load(self.path, into=self.state_dict()))
