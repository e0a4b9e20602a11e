"""Compare each convolution kernel with the most that its instructions can do on this CPU.

Usage: python benchmarks/limits.py MODELDIR [--json FILE]

A kernel's limit is the measured rate of its few arithmetic instructions in a bare loop, with
no loads, stores or widening, times the products that they make. The layers' own times come from
`demitasse bench`, on one thread. The loops are written for AVX2 and AVX-512: with another
instruction set in use, the rates are given without limits.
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


class Kernel(NamedTuple):
    instructions: tuple[str, ...]  # each feeds the next, and the last accumulates
    products: int
    vector_bytes: int


COUNT = ("vpandd", "vpopcntd", "vpaddd")
# By the first word of a microkernel's name: its instructions, and the products that they make in
# each 32-bit lane. Those of the low-bit kernels are for 1-bit weights.
STEPS = {
    "lookup16": (("vpshufb", "vpaddb"), 16),
    "lookup64": (("vpermb", "vpaddb"), 24),
    "popcount2": (COUNT, 32),
    "popcount3": (("vpternlogd", *COUNT[1:]), 32),
    "popcount4": (COUNT, 16),
    "dot": (("vpdpbusd",), 4),
    "int8": (("vpmaddubsw", "vpaddw"), 4),
    "int16": (("vpmaddwd", "vpaddd"), 2),
    "float": (("vfmadd231ps",), 1),
    "depthwise-dot3": (("vpdpbusd",), 3),
    "depthwise-dot5": (("vpdpbusd",), 3),
    "depthwise-int16": (("vpmullw", "vpaddw"), 2),
    "depthwise-float": (("vfmadd231ps",), 1),
}


def kernel_of(step: dict[str, Any]) -> tuple[str, Kernel | None]:
    """The name of a layer's kernel, and its instructions if there is a loop for them."""
    name, _, target = step["microkernel"].split()
    name = name.removeprefix("winograd-").removeprefix("decoding-").removesuffix("-paired")
    weight_bits = step["weight_bits"] if step["kernel"].startswith("low-bit") else None
    label = f"{name}, {weight_bits}-bit weights" if weight_bits else name
    if not target.startswith("avx") or name not in STEPS:
        return label, None
    (instructions, products), size = STEPS[name], 64 if target.startswith("avx512") else 32
    return label, Kernel(instructions, products * size // 4 // (weight_bits or 1), size)


def bare_loop(kernel: Kernel) -> str:
    """LLVM's text for a function that steps independent accumulators, which hides all latency."""
    vector = "zmm" if kernel.vector_bytes == 64 else "ymm"
    part, a, b = (f"{vector}{index}" for index in range(13, 16))
    lines = [
        "vzeroall",
        "mov rcx, rsp",
        "and rcx, -64",
        f"mov eax, {ITERATIONS}",
        ".p2align 6",
        "2:",
    ]
    for total in (f"{vector}{index}" for index in range(ACCUMULATORS)):
        forms = {
            "vpopcntd": f"vpopcntd {part}, {part}",
            "vpternlogd": f"vmovdqa64 {part}, {a}\\0Avpternlogd {part}, {a}, {b}, 202",
            "vpdpbusd": f"{'{vex} ' * (vector == 'ymm')}vpdpbusd {total}, {a}, {b}",
            "vfmadd231ps": f"vfmadd231ps {total}, {a}, {b}",
            # A table's entry comes from the first-level cache.
            "add-entry": f"vpaddw {total}, {total}, [rcx]",
        }
        for name in kernel.instructions:
            operands = (
                f"{total}, {total}, {part}" if name.startswith("vpadd") else f"{part}, {a}, {b}"
            )
            lines.append(forms.get(name, f"{name} {operands}"))
    body = "\\0A".join([*lines, "dec eax", "jnz 2b", "vzeroupper"])
    clobbers = ",".join(f"~{{{name}}}" for name in ["eax", "rcx", *(f"xmm{i}" for i in range(16))])
    call = f'call void asm sideeffect inteldialect "{body}", "{clobbers},~{{flags}}"()'
    return f"define void @run() {{\n{call}\nret void\n}}"


def steps_per_second(kernel: Kernel) -> float:
    """The best of many short bursts."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(bare_loop(kernel)), machine) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None)(engine.get_function_address("run"))
        return ACCUMULATORS * ITERATIONS / min(timeit.repeat(run, number=1, repeat=BURSTS))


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
        totals[kernel_of(step)[0]].update(products=products, seconds=step["median_seconds"])
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    files = {p.name.split(".")[0]: p for p in sorted(args.models.glob("*.qonnx.onnx"))}

    networks: dict[str, Any] = {}
    kernels: dict[str, Kernel | None] = {}
    for name, path in files.items():
        timed = bench(path, path.with_suffix("").with_suffix(".input.npy"))
        kernels.update(kernel_of(step) for step in timed["steps"] if step["kernel"])
        networks[name] = {
            "seconds": sum(step["median_seconds"] for step in timed["steps"]),
            "kernels": by_kernel(timed["steps"], weight_counts(path)),
        }
    limits = {
        name: kernel._asdict() | {"products_per_s": kernel.products * steps_per_second(kernel)}
        for name, kernel in sorted(kernels.items())
        if kernel
    }

    print(f"{'network':18}{'kernel':28}{'GMAC/s':>8}{'limit':>8}")
    for name, network in networks.items():
        for kernel, work in network["kernels"].items():
            limit = f"{limits[kernel]['products_per_s'] / 1e9:.0f}" if kernel in limits else "-"
            print(f"{name:18}{kernel:28}{work['products'] / work['seconds'] / 1e9:8.1f}{limit:>8}")
    if args.json:
        # The four layers that networks.py times are the bulk of this network.
        resnet = networks["resnet18_w1a2"]["kernels"]
        record = {
            "layer_kernel": max(resnet, key=lambda kernel: resnet[kernel]["products"]),
            "limits": limits,
            "networks": networks,
        }
        args.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
