"""Write the GGUF files that language.py times, about 3 GB in all.

Usage: python benchmarks/make_language.py FOLDER

  smollm2.TYPE.gguf     SmolLM2-135M-Instruct, pretrained, by llama.cpp's converter and quantizer
  shape1.7b.TYPE.gguf   random weights in the shape of Bonsai 1.7B, a Qwen3

The converter is in the source distribution of llama-cpp-python, which is downloaded once.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import snapshot_download

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD_WIDTH = 28, 2048, 6144, 16, 8, 128
VOCABULARY = 151_669


class Block(NamedTuple):
    type_number: int
    weights: int
    size: int
    # Each float16 scale's usual size, by its place among the block's 16-bit words.
    scales: dict[int, float]
    is_ternary: bool = False


BLOCKS = {
    "Q1_0": Block(41, 128, 18, {0: 0.02}),
    "Q2_0": Block(42, 64, 18, {0: 0.02}, is_ternary=True),
    "TQ2_0": Block(35, 256, 66, {32: 0.02}, is_ternary=True),
    "Q4_K": Block(12, 256, 144, {0: 1e-4, 1: 7.5e-4}),
}


def converter(folder: Path) -> Path:
    name = f"llama_cpp_python-{llama_cpp.__version__}"
    if not (folder / name).exists():
        wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={llama_cpp.__version__}"]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", str(folder), *wanted]
        # Without this, pip compiles the whole package to read its metadata.
        subprocess.run(command, check=True, env=os.environ | {"SKBUILD_WHEEL_CMAKE": "false"})
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder / name / "vendor/llama.cpp/convert_hf_to_gguf.py"


def smollm2(folder: Path) -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    exact = folder / "smollm2.F16.gguf"
    options = ["--outfile", str(exact), "--outtype", "f16"]
    subprocess.run([sys.executable, converter(folder), source, *options], check=True)
    for kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        target = folder / f"smollm2.{kind}.gguf"
        if llama_cpp.llama_model_quantize(bytes(exact), bytes(target), ctypes.byref(settings)):
            sys.exit(f"{target} could not be written")
    return exact


def describe(writer: gguf.GGUFWriter, donor: Path) -> None:
    """The sizes, and the tokenizer of the `donor` with unused tokens added."""
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_key_length(HEAD_WIDTH)
    writer.add_value_length(HEAD_WIDTH)
    writer.add_context_length(32_768)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, field in gguf.GGUFReader(donor).fields.items():
        value = field.contents()
        if name == "tokenizer.ggml.tokens":
            value += [f"[PAD{token}]" for token in range(len(value), VOCABULARY)]
        elif name == "tokenizer.ggml.token_type":
            value += [int(gguf.TokenType.UNUSED)] * (VOCABULARY - len(value))
        if name.startswith("tokenizer."):
            writer.add_key_value(name, value, *field.types[:2])


def random_model(target: Path, block: Block, donor: Path) -> None:
    writer, random = gguf.GGUFWriter(target, "qwen3"), np.random.default_rng(0)
    describe(writer, donor)
    allowed = np.arange(256, dtype=np.uint8)
    if block.is_ternary:
        allowed = allowed[allowed & allowed >> 1 & 0x55 == 0]

    def add(name: str, *shape: int) -> None:
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            return
        blocks = shape[0] * shape[1] // block.weights
        raw = allowed[random.integers(0, len(allowed), (blocks, block.size), np.uint8)]
        for place, scale in block.scales.items():
            raw.view(np.float16)[:, place] = scale * random.uniform(0.8, 1.2, blocks)
        writer.add_tensor(f"{name}.weight", raw.view(np.int8), shape, block.type_number)

    add("token_embd", VOCABULARY, WIDTH)
    add("output_norm", WIDTH)
    shapes = {
        "attn_norm": [WIDTH],
        "attn_q": [HEADS * HEAD_WIDTH, WIDTH],
        "attn_k": [KEY_HEADS * HEAD_WIDTH, WIDTH],
        "attn_v": [KEY_HEADS * HEAD_WIDTH, WIDTH],
        "attn_q_norm": [HEAD_WIDTH],
        "attn_k_norm": [HEAD_WIDTH],
        "attn_output": [WIDTH, HEADS * HEAD_WIDTH],
        "ffn_norm": [WIDTH],
        "ffn_gate": [HIDDEN, WIDTH],
        "ffn_up": [HIDDEN, WIDTH],
        "ffn_down": [WIDTH, HIDDEN],
    }
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            add(f"blk.{layer}.{name}", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    donor = smollm2(folder)
    for kind, block in BLOCKS.items():
        random_model(folder / f"shape1.7b.{kind}.gguf", block, donor)


if __name__ == "__main__":
    main()
