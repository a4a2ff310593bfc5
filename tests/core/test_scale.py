from distckpt.format.datafile import BLOCK
from tests.support import simulation


def test_documents_grow_no_faster_than_the_shards(tmp_path):
    shapes = {f"layers.{at}.weight": (1024, 8) for at in range(20)}
    few, many = (simulation.Job(tmp_path / str(ranks), shapes, ranks).document_sizes() for ranks in (16, 128))
    assert many["manifest"] <= 8 * few["manifest"]
    assert many["index"] <= 2 * few["index"]  # tensors share their layouts


def test_a_loading_rank_reads_only_the_blocks_that_it_needs(tmp_path):
    needed, read = simulation.Job(
        tmp_path, {"layers.0.weight": (84 * 1000, 2048)}, 84, moments=()
    ).load_one_tensor()
    assert needed <= read <= needed + 2 * BLOCK + 1024  # its rows begin and end inside a block
