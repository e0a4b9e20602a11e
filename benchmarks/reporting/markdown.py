"""Tables, and the figures in them, as text."""

from collections.abc import Iterable, Sequence

NONE = "n/a"


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text: Sequence[int] = ()) -> str:
    """The first column and those in `text` are aligned left, and the others right."""
    rule = ["---" if column in (0, *text) else "--:" for column in range(len(header))]
    return "\n".join(map(line, [header, rule, *rows]))


def duration(seconds: float) -> str:
    unit, value = ("ms", seconds * 1e3) if seconds >= 1e-3 else ("µs", seconds * 1e6)
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.{1 if size < 1e8 else 0}f} MB"


def is_loss(ratio: float) -> bool:
    """Whether a ratio is below 1 as it is printed."""
    return round(ratio, 2) < 1


def factor(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def times(ratio: float) -> str:
    return f"**{factor(ratio)}**" if is_loss(ratio) else factor(ratio)
