"""Tokenizers: byte-level ones against a regex engine's, and SentencePiece against a plain loop."""

import json
import random
from itertools import pairwise
from pydoc_data.topics import topics

import pytest
import tokenizers
from gguf_files import BYTE, CONTROL, END, NORMAL, UNKNOWN, USER_DEFINED, byte_tokenizer, write
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

import demitasse as dt

WORDS = "the object Class HTTPServer don't I'LL 1 23 4567 3.14 ... () / naïve 日本語 🙂 e\u0301 ½"
PIECES = [*WORDS.split(), " ", " ", "  ", " " * 9, "\n", "\r\n", "\t", "\0", "\u00a0"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed % 20)) for seed in range(200)]
CORPUS = [topics["objects"], topics["types"], *TEXTS]

ENDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, REST = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
MARKED = r"\p{L}\p{M}"
CASED = f"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
PATTERNS = {
    "llama-bpe": rf"{ENDS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{REST}[\r\n]*|{SPACES}",
    "qwen2": rf"{ENDS}|{LEAD}\p{{L}}+|\p{{N}}|{REST}[\r\n]*|{SPACES}",
    "qwen35": rf"{ENDS}|{LEAD}[{MARKED}]+|\p{{N}}| ?[^\s{MARKED}\p{{N}}]+[\r\n]*|{SPACES}",
    "tekken": rf"{CASED}|\p{{N}}|{REST}[\r\n/]*|{SPACES}",
    "gpt-4o": rf"{CASED}{ENDS}?|\p{{N}}{{1,3}}|{REST}[\r\n/]*|{SPACES}",
}


def load(folder, settings, architecture="llama"):
    return dt.Tokenizer(write(folder / "vocabulary.gguf", architecture, settings))


def trained(pre_tokenizer, texts, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options |= {"vocab_size": 900, "max_token_length": 12, "show_progress": False}
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    model = json.loads(tokenizer.to_str())["model"]
    return tokenizer, sorted(model["vocab"], key=model["vocab"].get), model["merges"]


@pytest.fixture(scope="module")
def byte_level():
    """Its merges cross the borders of words, so that a wrong border shows."""
    return trained(ByteLevel(False, use_regex=False), CORPUS, initial_alphabet=ByteLevel.alphabet())


@pytest.mark.parametrize("name", [*PATTERNS, "gpt-2", "smollm", "bitnet"])
def test_byte_level_tokens(name, byte_level, tmp_path):
    reference, tokens, merges = byte_level
    pattern = PATTERNS.get("llama-bpe" if name == "bitnet" else name)
    steps = [Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    steps += [Digits(individual_digits=True)] * (name == "smollm")
    reference.pre_tokenizer = Sequence([*steps, ByteLevel(False, use_regex=not pattern)])
    reference.model.ignore_merges = takes_words = name in ("llama-bpe", "tekken", "bitnet")
    merges = [" ".join(pair) for pair in merges]
    pre, architecture = (None, "bitnet-b1.58") if name == "bitnet" else (name, "llama")
    settings = byte_tokenizer(pre=pre, tokens=tokens, token_type=None, merges=merges)
    tokenizer = load(tmp_path, settings, architecture)
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text).ids, text
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.first_token is not None) == takes_words


def by_scores(text, tokens, scores):
    """Join the neighbours that make the best token, the leftmost of equals, until none do."""
    parts, ids = list(text.replace(" ", "▁")), {token: at for at, token in enumerate(tokens)}
    while True:
        joined = (ids.get(left + right) for left, right in pairwise(parts))
        ranked = [(-scores[token], at) for at, token in enumerate(joined) if token is not None]
        if not ranked:
            break
        at = min(ranked)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    spelled = ([p] if p in ids else [f"<0x{byte:02X}>" for byte in p.encode()] for p in parts)
    return [ids[name] for names in spelled for name in names]


@pytest.mark.parametrize("adds_space", [None, False])
def test_sentence_piece_tokens(adds_space, tmp_path):
    corpus = [text.replace(" ", "▁") for text in CORPUS[:2]]
    words = trained(Split("▁", "merged_with_next"), corpus)[1]
    runs = ["▁" * count for count in range(2, 7)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words, *runs]
    scores = [-float(at) for at in range(len(tokens) - len(runs))] + [-1e9] * len(runs)
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(tokens) - 259)
    fields = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": kinds}
    fields["add_space_prefix"] = adds_space
    tokenizer = load(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    prefix = " " if adds_space is None else ""
    for text in filter(None, TEXTS):
        expected = by_scores(prefix + text, tokens, scores)
        assert tokenizer.encode(text) == expected, text
        assert tokenizer.decode(expected) == text
        assert tokenizer.encode(f"<s>{text}</s>", special=True) == [1, *expected, 2]
        assert tokenizer.decode([1, *expected, 2]) == f"<s>{text}</s>"
    assert (tokenizer.encode(""), tokenizer.first_token, tokenizer.end_tokens) == ([], 1, [2])


def test_control_tokens_are_read_only_on_request_and_user_defined_ones_always(tmp_path):
    tokenizer = load(tmp_path, byte_tokenizer(user_defined=["<think>", "\n\n", "\n\n\n"]))
    text = "a<|im_end|><think>" + "\n" * 5
    assert tokenizer.encode(text) == [*b"a<|im_end|>", 259, 261, 260]
    assert tokenizer.encode(text, special=True) == [97, END, 259, 261, 260]
    assert tokenizer.decode([97, END, 259, 261, 260]) == text


def test_no_merge_makes_a_control_token(tmp_path):
    settings = byte_tokenizer(controls=["ab"], merges=["a b"], pre="llama-bpe")
    assert load(tmp_path, settings).encode("ab") == list(b"ab")


def test_a_well_known_end_token_is_one_whatever_its_type(tmp_path):
    settings = byte_tokenizer(user_defined=["<end_of_turn>"], eot_token_id=5)
    assert settings["tokenizer.ggml.token_type"][259] == USER_DEFINED
    tokenizer = load(tmp_path, settings)
    assert tokenizer.end_tokens == [5, END, 259]
    assert 259 not in tokenizer.encode("<end_of_turn>")


def test_a_closing_tag_of_html_ends_nothing(tmp_path):
    tokenizer = load(tmp_path, byte_tokenizer(user_defined=["</s>"]))
    assert (tokenizer.encode("</s>"), tokenizer.end_tokens) == ([259], [END])


def test_decoding_checks_its_tokens(tmp_path):
    tokenizer = load(tmp_path, byte_tokenizer())
    assert tokenizer.decode([97, *"日".encode()[:2]]) == "a\ufffd"
    with pytest.raises(IndexError, match=r"tokens\[1\] is 260"):
        tokenizer.decode([0, 260])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, 'tokenizer "bert"'),
        ({"model": None}, "no tokenizer"),
        ({"pre": "deepseek-llm"}, 'pre-tokenizer "deepseek-llm"'),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"merges": None}, "tokenizer.ggml.merges"),
        ({"merges": ["ab"]}, 'merge 0 is "ab"'),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"token_type": [9] * 260}, "token 0 has the type 9"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
        ({"eos_token_id": 260}, "eos_token_id is 260"),
    ],
)
def test_a_tokenizer_that_is_damaged_or_not_implemented_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, byte_tokenizer(**changes))
