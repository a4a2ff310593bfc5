"""Small tensors on a device, which a table packs on the host."""

import pytest
import torch
from torch import nn

from tests.device.stand_in import NAME
from tests.device.test_device import soon
from tests.state.harness import load, save


@pytest.mark.parametrize("async_save", [False, True])
def test_a_buffer_is_packed_after_other_streams_have_written_and_returns_to_its_device(tmp_path, async_save):
    steps = [(torch.full((4,), float(at)), at) for at in range(2100)]
    save(
        tmp_path,
        {"model": nn.Linear(1, 1), "replay": {"steps": [*steps, (soon(7.0), 0)]}},
        async_save=async_save,
    )
    fresh = {"steps": [(own := torch.ones(4), 0)]}
    load(tmp_path, {"model": nn.Linear(1, 1), "replay": fresh})
    assert [row[0].tolist()[0] for row in fresh["steps"]] == [*range(2100), 7]
    assert fresh["steps"][0][0] is own and {row[0].device.type for row in fresh["steps"]} == {NAME}
    assert sum(file.stat().st_size for file in tmp_path.glob("*/part-*")) < 10_000
