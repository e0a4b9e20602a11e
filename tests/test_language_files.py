"""GGUF files in other layouts, and ones that must be refused."""

import struct

import numpy as np
import pytest
from gguf_files import TOKENS, byte_tokenizer, llama, random_model, write

import demitasse as dt


def logits(path):
    return dt.LanguageModel(path).session().feed(TOKENS[:5])


@pytest.mark.parametrize(
    "layout", [{"split_max_tensors": 8}, {"alignment": 8}, {"alignment": 4096}]
)
def test_the_layout_of_a_file_changes_nothing(layout, tmp_path):
    plain = write(tmp_path / "plain.gguf", "llama", *llama())
    other = write(tmp_path / "other.gguf", "llama", *llama(), **layout)
    np.testing.assert_array_equal(logits(other), logits(plain))


def test_a_wrong_or_missing_part_is_named(tmp_path):
    first = write(tmp_path / "m.gguf", "llama", *llama(), split_max_tensors=8)
    second = tmp_path / "m-00002-of-00003.gguf"
    with pytest.raises(ValueError, match="give the first part"):
        dt.LanguageModel(second)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        dt.LanguageModel(first)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"prism.hadamard.block_size": 128}, {}, "prism.hadamard.block_size"),
        ({"rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"block_count": None}, {}, "llama.block_count"),
        ({"block_count": "two"}, {}, "llama.block_count"),
        ({"block_count": 2**31}, {}, "llama.block_count"),
        ({"block_count": 3}, {}, "blk.2"),
        ({"block_count": 1}, {}, "blk.1"),
        ({"feed_forward_length": 32}, {}, "ffn_gate"),
        ({"attention.head_count_kv": 3}, {}, "heads"),
        ({}, {"blk.0.surprise.weight": np.ones(4, "f4")}, "surprise"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight"),
        ({}, {"output_norm.weight": np.full(64, np.nan, "f4")}, "output_norm"),
        ({}, {"output.weight": (np.zeros(260 * 34, "u1"), (260, 64), 39)}, "MXFP4"),
        ({}, {"output.weight": (np.zeros(260 * 36, "u1"), (260, 64), 12)}, "multiple of 256"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(settings, tensors, message, tmp_path):
    own_settings, own_tensors = llama()
    tensors = {name: each for name, each in (own_tensors | tensors).items() if each is not None}
    with pytest.raises(ValueError, match=message):
        dt.LanguageModel(write(tmp_path / "m.gguf", "llama", own_settings | settings, tensors))


def test_an_unknown_architecture_is_named(tmp_path):
    with pytest.raises(ValueError, match="mamba"):
        dt.LanguageModel(write(tmp_path / "m.gguf", "mamba", *llama()))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = random_model(path := tmp_path / "m.gguf", width=16, layers=1).read_bytes()
    for length in [*range(40), *range(40, len(data), 331), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"m\.gguf"):
            dt.LanguageModel(path)


@pytest.mark.parametrize("place", [8, 16, 24])
def test_a_huge_count_is_refused_before_anything_is_allocated(place, tmp_path):
    data = bytearray(random_model(path := tmp_path / "m.gguf").read_bytes())
    struct.pack_into("<Q", data, place, 2**60)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=str(2**60)):
        dt.LanguageModel(path)


def test_a_damaged_header_gives_an_answer_or_an_error(tmp_path):
    data = random_model(path := tmp_path / "m.gguf", width=16, layers=1).read_bytes()
    random, refusals = np.random.default_rng(0), 0
    tokens, merges, end = (data.index(key) for key in (b".tokens", b".merges", b"ffn_down"))
    for place in random.choice([*range(tokens + 60), *range(merges - 60, end + 60)], 200):
        path.write_bytes(data[:place] + random.bytes(1) + data[place + 1 :])
        try:
            model = dt.LanguageModel(path, max_memory=1 << 26)
            list(model.generate([{"role": "user", "content": "hi"}], max_tokens=1))
        except (ValueError, MemoryError):
            refusals += 1
    assert 100 < refusals < 200


def test_a_file_whose_tokenizer_is_not_implemented_still_gives_logits(tmp_path):
    path = random_model(tmp_path / "m.gguf", byte_tokenizer(model="rwkv"))
    assert logits(path).shape == (260,)
    with pytest.raises(ValueError, match='tokenizer "rwkv"'):
        dt.LanguageModel(path).generate("hi")


def test_other_loaders_say_what_to_use_without_reading_the_file(tmp_path):
    with open(path := tmp_path / "huge.gguf", "wb") as file:
        file.write(b"GGUF")
        file.truncate(1 << 26)
    for call in (
        lambda: dt.load(path, max_memory=1000),
        lambda: dt.load(b"GGUF\3\0\0\0"),
        lambda: dt.compress(path, tmp_path / "out.onnx", max_memory=1000),
    ):
        with pytest.raises(ValueError, match=r"demitasse generate.*LanguageModel"):
            call()


def test_another_kind_of_file_is_not_taken_for_a_language_model(tmp_path):
    (path := tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    for load in dt.LanguageModel, dt.Tokenizer:
        with pytest.raises(ValueError, match="Git LFS pointer"):
            load(path)
        with pytest.raises(FileNotFoundError):
            load(tmp_path / "absent.gguf")
