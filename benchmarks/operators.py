"""Time demitasse's operators side by side with the fastest other ways to do the same jobs.

Usage: python benchmarks/operators.py [--threads N] [--only FAMILY] [--json FILE] [--compile]

Every answer is checked before it is timed. Contenders take turns within one run, and each is
credited with its best thread count up to --threads. "loop" is a plain Numba loop that stands in for
hand-written C++. The ratio is peer time over demitasse time. The floor is the bytes that must move
over the copy bandwidth at the same footprint; it is an estimate, which streaming stores or a
read-heavy kernel can beat. Exits with 1 if demitasse answers wrongly.
"""

import argparse
import json
import sys
from pathlib import Path

from memory import keep_freed_memory
from operator_suite import libraries
from operator_suite.timing import measure
from operator_suite.workloads import WORKLOADS


def main() -> int:
    families = sorted({family for family, _, _ in WORKLOADS})
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1, help="the most that a contender may use")
    parser.add_argument("--only", choices=families, help="run one family")
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile to the gradients (slow to start)"
    )
    args = parser.parse_args()
    libraries.loaded["torch.compile"] = libraries.torch if args.compile else None
    keep_freed_memory()

    line, results = "{:<33}{:>13}  {:<21}{:>10}{:>8}{:>11}".format, []
    print(line("workload", "demitasse us", "fastest peer", "peer us", "ratio", "floor us"))
    for family, name, build in WORKLOADS:
        if args.only not in (None, family):
            continue
        results.append(row := measure(name, build(), args.threads))
        own, peer, floor = (
            f"{row[key] * 1e6:,.2f}" if row[key] else "-"
            for key in ("demitasse_s", "peer_s", "floor_s")
        )
        ratio = f"{row['ratio']:.2f}x" if row["ratio"] else "-"
        print(line(name, own, row["peer"], peer, ratio, floor), flush=True)
    for note in libraries.notes:
        print(f"note: {note}")
    if args.json:
        record = {"threads": args.threads, "versions": libraries.versions(), "results": results}
        args.json.write_text(json.dumps(record, indent=1))
    return int(any("demitasse" in row["wrong"] for row in results))


if __name__ == "__main__":
    sys.exit(main())
