"""Time demitasse's operators side by side with the fastest other ways to do the same jobs.

Usage: python benchmarks/operators.py [--threads N] [--only PREFIX ...] [--json FILE] [--compile]

Every answer is checked before it is timed. Contenders take turns within one run, and each is
credited with its best thread count up to --threads. "loop" is a plain Numba loop that stands in for
hand-written C++. The limit is the time of a copy of the bytes that must move, at the same
footprint. It is an estimate, which streaming stores or a kernel that mostly reads can beat.
Exits with 1 if demitasse answers wrongly.
"""

import sys

import harness
from memory import keep_freed_memory
from operator_suite import libraries
from operator_suite.timing import measure
from operator_suite.workloads import WORKLOADS


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile to the gradients (slow to start)"
    )
    args = parser.parse_args()
    libraries.loaded["torch.compile"] = libraries.torch if args.compile else None
    keep_freed_memory()
    names = harness.chosen(WORKLOADS, args)
    rows = ((name, measure(name, WORKLOADS[name](), args.threads)) for name in names)
    return harness.record(rows, args)


if __name__ == "__main__":
    sys.exit(main())
