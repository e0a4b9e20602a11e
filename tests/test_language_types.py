"""Each type of GGUF tensor, on random bytes, against the floats that `gguf` decodes them to."""

from typing import NamedTuple

import gguf
import numpy as np
import pytest
from gguf_files import TOKENS, distance, llama, write

import demitasse as dt


class Layout(NamedTuple):
    number: int
    weights: int
    size: int
    scales: tuple[int, ...]  # where a block's float16 fields start


LAYOUTS = {
    "Q4_0": Layout(2, 32, 18, (0,)),
    "Q4_1": Layout(3, 32, 20, (0, 2)),
    "Q5_0": Layout(6, 32, 22, (0,)),
    "Q5_1": Layout(7, 32, 24, (0, 2)),
    "Q8_0": Layout(8, 32, 34, (0,)),
    "Q2_K": Layout(10, 256, 84, (80, 82)),
    "Q3_K": Layout(11, 256, 110, (108,)),
    "Q4_K": Layout(12, 256, 144, (0, 2)),
    "Q5_K": Layout(13, 256, 176, (0, 2)),
    "Q6_K": Layout(14, 256, 210, (208,)),
    "IQ4_NL": Layout(20, 32, 18, (0,)),
    "IQ4_XS": Layout(23, 256, 136, (0,)),
    "TQ1_0": Layout(34, 256, 54, (52,)),
    "TQ2_0": Layout(35, 256, 66, (64,)),
    "TQ2_0, ternary": Layout(35, 256, 66, (64,)),
    "Q1_0": Layout(41, 128, 18, (0,)),
    "Q2_0": Layout(42, 64, 18, (0,)),
    "Q2_0, ternary": Layout(42, 64, 18, (0,)),
    "Q2_0 in blocks of 128, ternary": Layout(142, 128, 34, (0,)),
    "Q2_0 in blocks of 128 under the old number": Layout(42, 128, 34, (0,)),
}
KINDS = [*LAYOUTS, "I2_S", "F16", "BF16"]
TRITS = np.uint8([byte for byte in range(256) if all(byte >> at & 3 < 3 for at in (0, 2, 4, 6))])


def decode(blocks, number):
    """`gguf` lacks the first three."""
    scales, codes = blocks[:, :2].copy().view("f2"), blocks[:, 2:]
    if number == 41:
        return scales * np.where(np.unpackbits(codes, 1, bitorder="little"), 1.0, -1.0)
    if number in (42, 142):
        codes = codes[:, :, None] >> np.uint8([0, 2, 4, 6]) & 3
        return scales * (codes.reshape(len(blocks), -1) - 1.0)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(number))


def random_tensor(kind, shape, random):
    """A tensor as `write` takes it, and its floats."""
    count, spread = np.prod(shape), shape[1] ** -0.5
    if kind == "I2_S":
        codes = random.choice(TRITS, (count // 128, 1, 32))
        floats = ((codes >> np.uint8([[6], [4], [2], [0]]) & 3) - 1.0) * np.float32(spread)
        raw, number = np.append(codes, np.float32([spread] + [0] * 7).view("u1")), 36
    elif kind in ("F16", "BF16"):
        number = gguf.GGMLQuantizationType[kind]
        raw = gguf.quantize(random.normal(0, spread, shape).astype("f4"), number).view("u1")
        floats = gguf.dequantize(raw, number)
    else:
        number, weights, size, scales = LAYOUTS[kind]
        bytes_ = TRITS if "ternary" in kind else np.arange(256, dtype="u1")
        raw = random.choice(bytes_, (count // weights, size))
        fields = [at // 2 for at in scales]
        values = random.uniform(0.5, 1, (len(raw), len(fields)))
        values *= random.choice([-1, 1], values.shape)
        raw.view("f2")[:, fields] = values
        raw.view("f2")[:, fields] = values * spread / decode(raw, number).std()
        floats = decode(raw, number)
    return (raw, shape, int(number)), floats.reshape(shape).astype("f4")


def error(folder, kinds, without=(), **sizes):
    """How far the logits with tensors of these `kinds` are from those with their floats."""
    settings, floats = llama(**{"width": 256, "layers": 1} | sizes)
    floats = {name: array for name, array in floats.items() if name not in without}
    coded, random = dict(floats), np.random.default_rng(1)
    for name, array in floats.items():
        if array.ndim == 2 and (kind := kinds(name)):
            coded[name], floats[name] = random_tensor(kind, array.shape, random)
    logits = []
    for name, tensors in {"coded": coded, "floats": floats}.items():
        model = dt.LanguageModel(write(folder / f"{name}.gguf", "llama", settings, tensors))
        logits.append(model.session().feed(TOKENS[:20], all_logits=True))
    return distance(*logits)


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_is_decoded_exactly(kind, tmp_path):
    # A last bit that differs can change how the cache rounds a key.
    assert error(tmp_path, lambda name: name == "token_embd.weight" and kind) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_layers_differ_only_by_the_rounding_of_their_inputs(kind, tmp_path):
    limit = 1e-3 if kind.endswith("F16") else 0.03
    assert error(tmp_path, lambda _: kind, without=["output.weight"], hidden=512) < limit


def test_a_file_may_mix_its_types(tmp_path):
    kinds = iter(["Q6_K", "Q8_0", "Q4_K", "F16", "Q4_K", "Q5_0", "Q1_0", "TQ1_0", "IQ4_NL"])
    assert error(tmp_path, lambda _: next(kinds)) < 0.03


def test_rows_need_only_be_whole_blocks(tmp_path):
    assert error(tmp_path, lambda _: "Q5_0", width=96, hidden=160, vocabulary=259) < 0.03
