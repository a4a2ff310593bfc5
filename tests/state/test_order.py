"""Ranks may list their items in any order."""

import torch
import torch.distributed as dist

from tests.state.harness import load, on, save


class Summed:
    """Saves and loads with collectives, which mix two items up unless the ranks take them in one order."""

    def __init__(self, value, log):
        self.value, self.log = value, log

    def state_dict(self):
        return {"value": self._mean(self.value)}

    def load_state_dict(self, state):
        self.value = self._mean(state["value"])
        self.log.append(self.value)

    def _mean(self, value):
        dist.all_reduce(total := torch.tensor(value))
        return total.item() / dist.get_world_size()


def test_every_rank_takes_the_items_in_the_order_of_rank_0(tmp_path):
    def run():
        def make(**values):
            items = [(name, Summed(value, log)) for name, value in values.items()]
            return dict(reversed(items) if dist.get_rank() else items)

        log = []
        save(tmp_path, make(z=1.0, a=10.0))
        load(tmp_path, make(z=0.0, a=0.0))
        return log

    assert on(2, run) == [[1.0, 10.0]] * 2
