"""Programs that go on saving after their main thread has ended. Each runs in a fork, and exits as usual."""

import atexit
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

LAST_WORDS = []
atexit.register(lambda: [call() for call in LAST_WORDS])  # before any import's own, and so run after them

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from distckpt import CheckpointManager  # noqa: E402


def manager_in(folder, **options):
    options = {"mirror": folder / "mirror", "async_save": True, **options}
    return CheckpointManager(folder / "root", {"x": torch.ones(3)}, **options)


def train(manager):
    for step in (1, 2):
        time.sleep(0.2)
        manager.save(step)


def a_thread_outlives_the_main_one(folder):
    threading.Thread(target=train, args=(manager_in(folder),)).start()


def a_pool_outlives_the_main_thread(folder):
    ThreadPoolExecutor(1).submit(train, manager_in(folder))


def a_thread_opens_the_manager_after_the_main_one_has_ended(folder):
    threading.Thread(target=lambda: (threading.main_thread().join(), train(manager_in(folder)))).start()


def pools_still_take_work_while_the_mirror_is_finished(folder):
    sys.kept = ProcessPoolExecutor(1)  # whose thread the exit waits for, too
    sys.kept.submit(int).result()
    pool = ThreadPoolExecutor(1)
    slow = os.fsync
    os.fsync = lambda file: (pool.submit(int).result(), slow(file))  # as some fsspec clients use one
    train(manager_in(folder))


def an_exit_handler_saves(folder):
    (manager := manager_in(folder)).save(1)
    LAST_WORDS.append(lambda: manager.save(2))


def an_exit_handler_saves_and_closes(folder):
    (manager := manager_in(folder)).save(1)
    LAST_WORDS.extend([lambda: manager.save(2), manager.close])


def exit_handlers_on_two_ranks_wait_longer_than_the_timeout_for_a_slow_mirror(folder):
    folder.mkdir()
    rank = 0 if (child := os.fork()) else 1
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    os.fsync = lambda file: time.sleep(0.2 * ("/mirror" in os.readlink(f"/proc/self/fd/{file}")))
    manager = manager_in(folder, async_save=False, timeout=4)
    LAST_WORDS.extend([lambda: manager.save(2), manager.close, lambda: child and os.waitpid(child, 0)])


fsync = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.01), fsync(descriptor))
for name in sys.argv[2:]:
    if not (child := os.fork()):
        globals()[name](Path(sys.argv[1], name))
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, name
