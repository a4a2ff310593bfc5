"""How much memory and storage a save takes."""

import ctypes
import gc
import re
from pathlib import Path

from benchmarks import contenders as c
from benchmarks.measuring import on_ranks, target
from benchmarks.workload import gpt2, local_tensors, take_step

MIB = 1 << 20


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def extra_peak(work):
    """MiB above what the process held before, once it has returned all that it does not use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    work()
    return resident("VmHWM") - before


def peaks(setting):
    def measure(strategy):
        state = gpt2(strategy)
        sharded = c.Ours(state, setting.tmpfs / strategy, format="sharded")
        full = c.Ours(state, setting.tmpfs / strategy, name="full", format="full")
        background = c.Ours(
            state, setting.tmpfs / strategy, name="async", format="sharded", async_save=True, keep_last=1
        )
        levels = []

        def many_saves():
            for _ in range(50 if strategy == "fsdp2" else 3):
                background.save()
                background.finish()
                levels.append(resident())

        largest = max(parameter.numel() * 4 for parameter in state["model"].parameters()) / MIB
        written = (
            sum(tensor.nbytes for tensor in local_tensors(state)) / MIB / (2 if strategy == "ddp" else 1)
        )
        return {
            "sharded save": (extra_peak(sharded.save), 256),
            "its load": (extra_peak(sharded.load), 256),
            "full save": (extra_peak(full.save), 256 + (2 * largest if strategy == "fsdp2" else 0)),
            "its load ": (extra_peak(full.load), 256),
            "async sharded saves": (extra_peak(many_saves), written + 256),
            f"growth from the 2nd to the last of {len(levels)}": (levels[-1] - levels[1], 16),
        }

    for strategy in ("fsdp2", "ddp"):
        results = on_ranks(2, lambda _, strategy=strategy: measure(strategy))
        print(f"\nExtra memory on the rank that needs most; {strategy.upper()}, 2 ranks")
        for label in results[0]:
            peak, limit = max(each[label] for each in results)
            target(label.strip(), peak, at_most=limit, unit=" MiB")


def reuse(setting):
    """A trained weight changes three tensors, so 98% of the weights is less than 98% of the state."""
    cases = {
        "98% of the state frozen": ("transformer.wpe.weight",),
        "98% of the weights frozen": ("transformer.h.11.mlp.c_fc.weight",),
    }

    def measure(title):
        state = gpt2("fsdp2", trainable=cases[title].__contains__)
        manager = c.Ours(state, setting.disk, name=title, reuse_unchanged=True).manager
        manager.save(1)
        take_step(state)
        saved = manager.save(2)
        files = [path.stat() for path in Path(saved.path).rglob("*") if path.is_file()]
        changed = 3 * sum(each.numel() * 4 for each in state["model"].parameters() if each.requires_grad)
        return sum(file.st_size for file in files if file.st_nlink == 1), changed, saved.size_bytes

    for title in cases:
        new, changed, size = on_ranks(2, lambda _, title=title: measure(title))[0]
        print(f"\nreuse_unchanged with {title}: {changed / size:.2%} of {size / 1e6:.0f} MB changes")
        target("new bytes", 100 * new / size, at_most=5, unit="%")
