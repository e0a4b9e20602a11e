"""Compare each convolution kernel with the most that its instructions can do on this CPU.

Usage: python benchmarks/limits.py MODELDIR [--json FILE]

A kernel's limit is the measured rate of its one or two arithmetic instructions in a bare loop, with
no loads, stores or widening, times the products that they make. The layers' own times come from
`demitasse bench`, on one thread. The loops are written for AVX2: with another instruction set in
use, the rates are given without limits.
"""

import argparse
import ctypes
import json
import math
import subprocess
import sys
import timeit
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import onnx

ACCUMULATORS, ITERATIONS, BURSTS = 12, 500_000, 40
MAX_BYTE_PRODUCT_BITS = 12  # wider products would overflow 16-bit sums within a few steps


class Kernel(NamedTuple):
    multiply: str
    add: str | None  # None if `multiply` accumulates
    products: int


KERNELS = {
    "lookup, 1-bit weights": Kernel("vpshufb", "vpaddb", 128),
    "lookup, 2-bit weights": Kernel("vpshufb", "vpaddb", 64),
    "integer, bytes": Kernel("vpmaddubsw", "vpaddw", 32),
    "integer, words": Kernel("vpmaddwd", "vpaddd", 16),
    "depthwise": Kernel("vpmullw", "vpaddw", 16),
    "float": Kernel("vfmadd231ps", None, 8),
}


def bare_loop(kernel: Kernel) -> str:
    """LLVM's text for a function that steps independent accumulators, which hides all latency."""
    lines = ["vzeroall", f"mov eax, {ITERATIONS}", ".p2align 6", "2:"]
    for total in (f"ymm{index}" for index in range(ACCUMULATORS)):
        if kernel.add:
            lines.append(f"{kernel.multiply} ymm13, ymm14, ymm15")
            lines.append(f"{kernel.add} {total}, {total}, ymm13")
        else:
            lines.append(f"{kernel.multiply} {total}, ymm14, ymm15")
    body = "\\0A".join([*lines, "dec eax", "jnz 2b", "vzeroupper"])
    clobbers = ",".join(f"~{{{name}}}" for name in ["eax", *(f"xmm{i}" for i in range(16))])
    call = f'call void asm sideeffect inteldialect "{body}", "{clobbers},~{{flags}}"()'
    return f"define void @run() {{\n{call}\nret void\n}}"


def steps_per_second(kernel: Kernel) -> float:
    """The best of many short bursts."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_default_triple().create_target_machine(features="+avx2,+fma")
    with llvm.create_mcjit_compiler(llvm.parse_assembly(bare_loop(kernel)), machine) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None)(engine.get_function_address("run"))
        return ACCUMULATORS * ITERATIONS / min(timeit.repeat(run, number=1, repeat=BURSTS))


def kernel_of(step: dict[str, Any]) -> str:
    if step["kernel"] == "low-bit lookup":
        return f"lookup, {step['weight_bits']}-bit weights"
    if step["kernel"] == "integer":
        narrow = step["weight_bits"] + step["activation_bits"] <= MAX_BYTE_PRODUCT_BITS
        return "integer, bytes" if narrow else "integer, words"
    return str(step["kernel"])


def weight_counts(path: Path) -> dict[str, int]:
    """How many weights each layer has. They may reach it through a quantizer or a transpose."""
    graph = onnx.load(path).graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.input and node.input[0] in sizes:
            sizes[node.output[0]] = sizes[node.input[0]]
    layers = (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
    return {node.name: sizes[node.input[1]] for node in layers}


def bench(path: Path, x: Path) -> Any:
    command = ["bench", str(path), f"--input=x={x}", "--threads=1", "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-m", "demitasse", *command]))


def by_kernel(steps: list[dict[str, Any]], weights: dict[str, int]) -> dict[str, Counter[str]]:
    """Each kernel's multiply-accumulates and seconds. A weight is used once for each pixel."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for step in filter(lambda step: step["kernel"], steps):
        products = math.prod(step["shape"][:-1]) * weights[step["name"]]
        totals[kernel_of(step)].update(products=products, seconds=step["median_seconds"])
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    files = {p.name.split(".")[0]: p for p in sorted(args.models.glob("*.qonnx.onnx"))}
    files["resnet18_float"] = args.models / "resnet18_w1a2.fp32.onnx"

    networks: dict[str, Any] = {}
    for name, path in files.items():
        timed = bench(path, path.with_suffix("").with_suffix(".input.npy"))
        networks[name] = {
            "seconds": sum(step["median_seconds"] for step in timed["steps"]),
            "kernels": by_kernel(timed["steps"], weight_counts(path)),
        }
    instruction_set = timed["instruction_set"]
    limits = {
        name: kernel._asdict() | {"products_per_s": kernel.products * steps_per_second(kernel)}
        for name, kernel in KERNELS.items()
        if instruction_set.lower() == "avx2"
    }

    print(f"{'network':18}{'kernel':24}{'GMAC/s':>8}{'limit':>8}")
    for name, network in networks.items():
        for kernel, work in network["kernels"].items():
            limit = f"{limits[kernel]['products_per_s'] / 1e9:.0f}" if limits else "-"
            print(f"{name:18}{kernel:24}{work['products'] / work['seconds'] / 1e9:8.1f}{limit:>8}")
    if args.json:
        record = {"instruction_set": instruction_set, "limits": limits, "networks": networks}
        args.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
