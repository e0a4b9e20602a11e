"""A bar chart for the README. It has no background, and its mid-tones suit light and dark pages."""

from html import escape

from .results import THREADS, Results, is_loss, kind, over

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 680, 150, 90, 56, 26
BAR, GAP = 12, 10
INK, COLOURS = "#757d87", {"1": "#2f7fd8", "2": "#c9822b"}


def file_name(results: Results) -> str:
    return f"speed-{kind(results)}.svg"


def title(results: Results) -> str:
    return f"Speed over the fastest int8 peer, with {kind(results).upper()}"


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    style = f'text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def speedups(results: Results) -> str:
    series = {threads: over(results, threads, "int8") for threads in THREADS}
    largest = max(row.ratio for rows in series.values() for row in rows.values())
    scale, pitch = (WIDTH - LEFT - RIGHT) / max(largest, 1), len(series) * BAR + GAP
    foot = TOP + pitch * len(series["1"])

    shapes = [text(LEFT, 18, title(results), size=15)]
    for index, (threads, label) in enumerate(THREADS.items()):
        x = LEFT + 120 * index
        shapes += [box(x, 30, 11, 11, COLOURS[threads]), text(x + 16, 40, label)]
    shapes.append(box(LEFT + scale - 0.5, TOP - 6, 1, foot - TOP + 8, INK))
    shapes.append(text(LEFT + scale, foot + 17, "as fast as int8", "middle"))
    for row, name in enumerate(series["1"]):
        shapes.append(text(LEFT - 8, TOP + row * pitch + BAR + 4, name, "end"))
        for index, (threads, rows) in enumerate(series.items()):
            y, ratio = TOP + row * pitch + index * BAR, rows[name].ratio
            label = f"{ratio:.2f}\N{MULTIPLICATION SIGN}" + (", slower" if is_loss(ratio) else "")
            shapes.append(box(LEFT, y, ratio * scale, BAR - 1, COLOURS[threads]))
            shapes.append(text(LEFT + max(ratio, 1) * scale + 5, y + BAR - 2, label, size=12))

    size = f'width="{WIDTH}" height="{foot + BOTTOM}" viewBox="0 0 {WIDTH} {foot + BOTTOM}"'
    style = f'font-family="sans-serif" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([opening, f"<title>{title(results)}</title>", *shapes, "</svg>\n"])
