"""A small transformer that predicts the next byte of the Python language reference."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

VOCABULARY = 256


def datasets(context: int) -> tuple[Subset, Subset]:
    """Training and validation pairs of (bytes, next bytes), cut from the text behind Python's help()."""
    # Topics overlap, and a paragraph must not be on both sides of the split.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = torch.frombuffer(bytearray("\n\n".join(paragraphs).encode()), dtype=torch.uint8).long()
    windows = text.unfold(0, context + 1, context)
    pairs = TensorDataset(windows[:, :-1], windows[:, 1:])
    held_out = range(0, len(pairs), 32)
    return Subset(pairs, [index for index in range(len(pairs)) if index not in held_out]), Subset(
        pairs, held_out
    )


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.project_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class LanguageModel(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean loss per byte."""
        logits = self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
