"""Decoding through a codebook, and its gradient."""

import numpy as np

from .case import Array, Call, Case, normal, tensors
from .libraries import dt, jit, prange, torch
from .scatter import add_at_loop

COUNT = 11_000_000
BLOCK = 65536  # NumPy works in blocks, so that its temporaries stay in cache


@jit(parallel=True)
def decode_loop(codebook: Array, codes: Array, out: Array) -> Array:
    for i in prange(len(codes)):
        out[i] = codebook[codes[i]]
    return out


def operands(entries: int) -> tuple[Array, Array, Array]:
    """A codebook, its codes, and a float for each code."""
    codebook, data = normal((entries,)), normal((COUNT,), 1)
    codes = np.clip((normal((COUNT,), 2) / 6 + 0.5) * entries, 0, entries - 1).astype("u1")
    return codebook, codes, data


def in_blocks(codes: Array, data: Array) -> list[tuple[Array, Array]]:
    return [(codes[i : i + BLOCK], data[i : i + BLOCK]) for i in range(0, COUNT, BLOCK)]


def decode(entries: int) -> Case:
    codebook, codes, out = operands(entries)
    t_codebook, t_codes, t_out = tensors(codebook, codes, out)
    pairs = np.stack(np.meshgrid(np.resize(codebook, 256), codebook), axis=-1).view("u8")
    blocks = [(c.view("<u2"), values.view("u8")) for c, values in in_blocks(codes, out)]

    def two_at_a_time() -> Array:
        for code_pairs, values in blocks:
            pairs.take(code_pairs, out=values, mode="wrap")
        return out

    contenders: dict[str, Call] = {
        "numpy take": two_at_a_time,
        "torch index_select": lambda: torch.index_select(t_codebook, 0, t_codes.int(), out=t_out),
        "loop prange": lambda: decode_loop(codebook, codes, out),
        "demitasse": lambda: dt.decode(codebook, codes, out=out),
    }
    return Case(contenders, 5 * COUNT, target=out)


def decode_grad(entries: int) -> Case:
    codebook, codes, grad = operands(entries)
    (t_codes, t_grad), blocks = tensors(codes, grad), in_blocks(codes, grad)
    contenders: dict[str, Call] = {
        "numpy bincount": lambda: sum(np.bincount(c, values, entries) for c, values in blocks),
        "torch bincount": lambda: torch.bincount(t_codes, t_grad, entries),
        "loop": lambda: add_at_loop(np.zeros_like(codebook), codes, grad),
        "demitasse": lambda: dt.decode_grad(codebook, codes, grad),
    }
    return Case(contenders, 5 * COUNT, tolerance=1e-3)
