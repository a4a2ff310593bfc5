"""Small datasets that show what was read and which random numbers were drawn."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]


class Noisy:
    """Sample i is i, followed by a draw from each global generator."""

    def __init__(self, length):
        self.length = length
        self.read = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, *draws()], dtype=torch.float64)


class Stream(IterableDataset):
    """Counts up in each worker, and knows how far it is."""

    def __init__(self, length):
        self.length = length
        self.next = self.start = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        return self._count()

    def _count(self):
        worker = get_worker_info()
        while self.next < self.length:
            self.next += 1
            yield self.next + (100 * worker.id if worker else 0)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]
