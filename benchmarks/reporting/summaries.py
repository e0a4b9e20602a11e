"""The figures that the README and docs/performance.md give."""

from statistics import geometric_mean

from .markdown import is_loss, table, times
from .results import THREADS, Results, Rows

FOUR_BIT_FILES = Rows("quantized", r"\.(w4|q4|nf4)")
INT8_FILES = Rows("quantized", r"\.(qdq|qoperator|dynamic)")
FLOAT_FILES = Rows("quantized", r"\.float")

# What loads, its best peer, and the rows that speak for it, each under a label.
HEADLINES: list[tuple[str, str, dict[str, Rows]]] = [
    *(
        (
            f"GGUF, {bits}",
            "llama.cpp",
            {
                "prompts": Rows("language", f"{types}.*prompt"),
                "tokens": Rows("language", f"{types}.*(tokens|deep)"),
            },
        )
        for bits, types in [("1 bit", "Q1_"), ("ternary", "Q2_"), ("4 to 8 bits", "Q[48]_")]
    ),
    (
        "QONNX, 1- or 2-bit weights and activations",
        "ONNX Runtime or OpenVINO, in int8",
        {"": Rows("networks", "_w[12]a", "int8")},
    ),
    (
        "QONNX, 4-bit weights and activations",
        "ONNX Runtime or OpenVINO, in int8",
        {"": Rows("networks", "_w4a", "int8")},
    ),
    ("ONNX, 4-bit weights", "ONNX Runtime or OpenVINO", {"": FOUR_BIT_FILES}),
    ("ONNX, int8", "ONNX Runtime or OpenVINO", {"": INT8_FILES}),
    ("ONNX, float", "ONNX Runtime or OpenVINO", {"": FLOAT_FILES}),
    ("Packed embedding tables", "PyTorch or FBGEMM", {"": Rows("tables")}),
]

# By the name of a block in docs/performance.md.
SUMMARIES: dict[str, dict[str, Rows]] = {
    "language": {"prompts": Rows("language", "prompt"), "tokens": Rows("language", "tokens|deep")},
    "networks": {
        "layers": Rows("networks", "^qconv", "int8"),
        "networks": Rows("networks", r"_w\da", "int8"),
    },
    "quantized": {
        "4-bit": FOUR_BIT_FILES,
        "int8": INT8_FILES,
        "float": FLOAT_FILES,
    },
    "compression": {
        "with activations": Rows("quantized", r"compress_w\da"),
        "weights alone": Rows("quantized", r"compress_w\d[,_]"),
    },
    "everyday": {"all": Rows("everyday")},
    "operators": {"all": Rows("operators")},
    "tables": {"one bag": Rows("tables", "one bag"), "256 bags": Rows("tables", "256 bags")},
    "sharded": {"all": Rows("sharded")},
}


def spread(ratios: dict[str, float]) -> str:
    ends = dict.fromkeys(times(end(ratios.values())) for end in (min, max))
    return " to ".join(ends)


def headlines(results: Results) -> str:
    rows = [
        [
            what,
            peer,
            ", ".join(
                f"{label} {spread(rows.ratios(results))}".strip() for label, rows in own.items()
            ),
        ]
        for what, peer, own in HEADLINES
    ]
    return table(["What loads", "Best peer", "Speed over it"], rows, text=[1, 2])


def summary(results: Results, block: str) -> list[list[str]]:
    """For each group of rows: its geometric means, and its worst row on any number of threads."""
    lines = []
    for label, rows in SUMMARIES[block].items():
        ratios = {threads: rows.ratios(results, threads) for threads in THREADS}
        means = [times(geometric_mean(each.values())) if each else "" for each in ratios.values()]
        _, name = min((ratio, name) for each in ratios.values() for name, ratio in each.items())
        losses = sum(
            any(is_loss(each.get(name, 1)) for each in ratios.values()) for name in ratios["1"]
        )
        lines.append([label, *means, f"{losses} of {len(ratios['1'])}", name])
    return lines
