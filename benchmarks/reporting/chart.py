"""A bar chart for the README. It has no background, and its mid-tones suit light and dark pages."""

from html import escape

from .markdown import factor, is_loss
from .results import THREADS, Results, Rows, kind

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 760, 290, 60, 56, 26
BAR, GAP = 12, 10
INK, COLOURS = "#757d87", {"1": "#2f7fd8", "2": "#c9822b"}

# Each label's one row.
BARS = {
    "1-bit language model, prompt": Rows("language", "Q1_0, prompt"),
    "1-bit language model, tokens": Rows("language", "Q1_0, tokens"),
    "Ternary language model, prompt": Rows("language", "TQ2_0, prompt"),
    "Ternary language model, tokens": Rows("language", "TQ2_0, tokens"),
    "4-bit language model, prompt": Rows("language", "Q4_K, prompt"),
    "4-bit language model, tokens": Rows("language", "Q4_K, tokens"),
    "ResNet-18, 1-bit weights, 2-bit activations": Rows("networks", "resnet18_w1a2", "int8"),
    "ResNet-18, 4-bit weights and activations": Rows("networks", "resnet18_w4a4", "int8"),
    "ResNet-18, int8": Rows("quantized", r"resnet18\.qdq"),
}


def file_name(results: Results) -> str:
    return f"speed-{kind(results)}.svg"


def title(results: Results) -> str:
    return f"Speed over the best peer, with {kind(results).upper()}"


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    style = f'text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def speedups(results: Results) -> str:
    series = {
        threads: {name: min(rows.ratios(results, threads).values()) for name, rows in BARS.items()}
        for threads in THREADS
    }
    largest = max(ratio for ratios in series.values() for ratio in ratios.values())
    scale, pitch = (WIDTH - LEFT - RIGHT) / max(largest, 1), len(series) * BAR + GAP
    foot = TOP + pitch * len(series["1"])

    shapes = [text(LEFT, 18, title(results), size=15)]
    for index, (threads, label) in enumerate(THREADS.items()):
        x = LEFT + 120 * index
        shapes += [box(x, 30, 11, 11, COLOURS[threads]), text(x + 16, 40, label)]
    shapes.append(box(LEFT + scale - 0.5, TOP - 6, 1, foot - TOP + 8, INK))
    shapes.append(text(LEFT + scale, foot + 17, "the best peer", "middle"))
    for row, name in enumerate(series["1"]):
        shapes.append(text(LEFT - 8, TOP + row * pitch + BAR + 4, name, "end"))
        for index, (threads, ratios) in enumerate(series.items()):
            y, ratio = TOP + row * pitch + index * BAR, ratios[name]
            label = factor(ratio) + (", slower" if is_loss(ratio) else "")
            shapes.append(box(LEFT, y, ratio * scale, BAR - 1, COLOURS[threads]))
            shapes.append(text(LEFT + max(ratio, 1) * scale + 5, y + BAR - 2, label, size=12))

    size = f'width="{WIDTH}" height="{foot + BOTTOM}" viewBox="0 0 {WIDTH} {foot + BOTTOM}"'
    style = f'font-family="sans-serif" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([opening, f"<title>{title(results)}</title>", *shapes, "</svg>\n"])
