"""Draws docs/chart.svg from benchmarks/results.json. Needs only Python."""

import json
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
CHART = Path(__file__).parents[1] / "docs" / "chart.svg"

PANELS = [
    ("Save to tmpfs", "peers", 0),
    ("Load from tmpfs", "peers", 1),
    ("Save to disk, synced", "disk", 0),
    ("Training time lost to an async save", "pause", 1),
]
"""A heading, a section, and which of its reports."""

COLORS = {"distckpt": "#1f6feb", "plain write or read": "#d0d7de"}
PANEL, LABELS, BARS, ROW = 420, 185, 175, 21


def text(x, y, words, extra=""):
    return f'<text x="{x:.0f}" y="{y}"{extra}>{escape(words)}</text>'


def panel(x, y, heading, seconds):
    yield text(x, y, heading, ' font-weight="bold"')
    for row, (name, value) in enumerate(sorted(seconds.items(), key=lambda pair: pair[1]), 1):
        line, width = y + row * ROW, BARS * value / max(seconds.values())
        color = COLORS.get(name, "#8c959f")
        yield text(x + LABELS - 8, line, name, ' text-anchor="end"')
        yield f'<rect x="{x + LABELS}" y="{line - 12}" width="{width:.0f}" height="15" fill="{color}"/>'
        yield text(x + LABELS + width + 6, line, f"{value:.2f} s")


def draw(results):
    title = "GPT-2 small with AdamW, 1.49 GB, under FSDP2 on 2 CPU ranks. Shorter is better."
    parts, y = [text(16, 26, title, ' font-size="14"')], 58
    for first in range(0, len(PANELS), 2):
        rows = 0
        for column, (heading, section, number) in enumerate(PANELS[first : first + 2]):
            seconds = list(results[section]["seconds"].values())[number]
            parts += panel(16 + column * PANEL, y, heading, seconds)
            rows = max(rows, len(seconds))
        y += (rows + 1) * ROW + 16
    note = f"{results['peers']['machine']}. distckpt's times include its checksums and its search for NaN."
    parts.append(text(16, y - 6, note, ' fill="#57606a"'))
    size = f'width="{2 * PANEL + 16}" height="{y + 8}"'
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', f'<rect {size} fill="#ffffff"/>']
    return "\n".join([*head, *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(RESULTS.read_text())))
