"""A fingerprint depends on every bit and its place, and on nothing else."""

import itertools
import math

import pytest
import torch

from distckpt.format.snapshot import Piece
from distckpt.state import fingerprint
from distckpt.state.fingerprint import combined, fingerprints

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def of(*tensors):
    return fingerprints([Piece((0,) * tensor.ndim, tensor) for tensor in tensors])


def noise(shape, dtype):
    size = (math.prod(shape) * dtype.itemsize,)
    raw = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return raw.view(dtype).view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9001,), (5, 4200), (3, 4, 5, 2)])
def test_pieces_add_up_to_one_value_however_the_tensor_is_cut(dtype, shape, monkeypatch):
    tensor = noise(shape, dtype)
    (expected,) = of(tensor)
    halves = [[(0, size // 2), (size // 2, size)] for size in shape]
    pieces = [
        Piece(tuple(start for start, _ in box), tensor[tuple(slice(*bounds) for bounds in box)])
        for box in itertools.product(*halves)
    ]
    assert combined(fingerprints(pieces)) == expected
    monkeypatch.setattr(fingerprint, "_HOST_SLAB", 1000 if tensor.numel() > 1000 else 7)
    assert of(tensor) == [expected]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_single_bit_counts(dtype):
    raw = noise((6 * dtype.itemsize,), torch.uint8)
    flipped = [raw.clone() for _ in range(8 * len(raw))]
    for bit, each in enumerate(flipped):
        each[bit // 8] ^= 1 << bit % 8
    assert len(set(of(*(each.view(dtype).view(2, 3) for each in [raw, *flipped])))) == len(flipped) + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_orderly_changes_do_not_cancel(dtype):
    signs = torch.ones(1, 1)
    for _ in range(7):
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    base = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    zeros = torch.zeros_like(base)
    variants = [base, -base, base.T, base.flip(0), base.flip(1), base.roll(1, 0), base.roll(64, 1)]
    variants += [zeros, -zeros, signs, -signs, *(base * row for row in signs[1:])]
    variants += [base * torch.outer(row, row) for row in signs[1:]]
    assert len(set(of(*(each.to(dtype) for each in variants)))) == len(variants)


def test_nans_are_told_apart_by_their_payloads_alone():
    one, same, other = (
        torch.tensor([0x7FC00000 + n], dtype=torch.int32).view(torch.float32) for n in (1, 1, 2)
    )
    assert of(one) == of(same) != of(other)


def test_only_the_values_count():
    tensor = torch.randn(4, 6, dtype=torch.complex64)
    assert len(set(of(tensor, tensor.T.contiguous().T, tensor.conj().resolve_conj().conj()))) == 1
    assert of(torch.nn.Parameter(tensor.real)) == of(tensor.real.clone())
    assert of(torch.ones(1).expand(5)) == of(torch.ones(5))
    assert of(torch.empty(0, 3), torch.tensor(True), torch.tensor(2.0)) == [0, 1, 0x40000000]


def test_it_is_the_function_that_checkpoints_rely_on():
    def factor(series, index):
        bits = (index + 1 + (series << 48)) * 0x9E3779B97F4A7C15 % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31 | 1

    expected = -5 * factor(0, 0) * factor(1, 2) * factor(2, 1) * factor(3, 4) % 2**64
    assert fingerprints([Piece((2, 4100), torch.tensor([[-5]], dtype=torch.int32))]) == [expected]
