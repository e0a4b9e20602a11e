"""Writes tiny GGUF language models."""

import gguf
import numpy as np

TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
FIRST, END, TURN = 256, 257, 258
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(path, architecture, settings, tensors=None, alignment=None, **options):
    """Write a file, and return the path of its first part.

    A key of `settings` that has no namespace gets the architecture's, and a value of None is left
    out. A tensor is an array, or its bytes, its shape and the number of its type.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in settings.items():
        key = name if name.startswith(("general.", "tokenizer.", "prism.")) else None
        if value is not None:
            writer.add_key_value(key or f"{architecture}.{name}", value, kind_of(value))
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            raw, shape, number = tensor
            writer.add_tensor(name, raw.view(np.int8), raw_shape=shape, raw_dtype=number)
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-of-*"), default=path)


def kind_of(value):
    is_count = type(value) is int and value >= 0
    return gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)


def byte_letters():
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


def byte_tokenizer(template=CHATML, controls=(), user_defined=(), **changes):
    """Token n is byte n, and then come FIRST, END and TURN. The only merge is of two zero bytes."""
    letters, controls = byte_letters(), ["<s>", "<|im_end|>", "<|im_start|>", *controls]
    kinds = [NORMAL] * 256 + [CONTROL] * len(controls) + [USER_DEFINED] * len(user_defined)
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*letters, *controls, *user_defined, letters[0] * 2],
        "token_type": [*kinds, NORMAL],
        "merges": [f"{letters[0]} {letters[0]}"],
        "bos_token_id": FIRST,
        "eos_token_id": END,
    }
    settings = {f"tokenizer.ggml.{name}": value for name, value in (fields | changes).items()}
    return settings | {"tokenizer.chat_template": template}


def llama(width=64, layers=2, vocabulary=260, hidden=None, context=512, seed=0):
    """The settings and the float32 tensors of a random Llama."""
    random, hidden = np.random.default_rng(seed), hidden or width
    settings = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width)}
    shapes["output_norm"] = (width,)
    for layer in range(layers):
        own = dict.fromkeys(["attn_norm", "ffn_norm"], (width,))
        own |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
        own |= dict.fromkeys(["attn_k", "attn_v"], (width // 2, width))
        own |= dict.fromkeys(["ffn_gate", "ffn_up"], (hidden, width))
        own["ffn_down"] = (width, hidden)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, width**-0.5, shape).astype("f4")
        for name, shape in shapes.items()
    }
    return settings, tensors


def random_model(path, settings=None, **sizes):
    """A Llama with random weights and `byte_tokenizer`."""
    own, tensors = llama(**sizes)
    return write(path, "llama", own | byte_tokenizer() | (settings or {}), tensors)


def reciter(path, tokens, settings=None):
    """A model that follows each of `tokens` with the next, and any other token with the first."""
    own, tensors = llama(width=264, layers=1, hidden=8, context=4096)
    tensors = {name: np.full_like(array, array.ndim == 1) for name, array in tensors.items()}
    successors = np.full(260, tokens[0])
    successors[tokens[:-1]] = tokens[1:]
    tensors["token_embd.weight"][:, :260] = np.eye(260)
    tensors["output.weight"][successors, np.arange(260)] = 10
    return write(path, "llama", own | byte_tokenizer() | (settings or {}), tensors)


def distance(got, want):
    """The relative error of logits, which mean the same when a row is shifted."""
    assert got.shape == want.shape
    got, want = (logits - logits.mean(-1, keepdims=True) for logits in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def perplexity(logits, targets):
    logits = np.asarray(logits, float)
    chosen = logits[np.arange(len(targets)), targets]
    return np.exp(np.mean(np.logaddexp.reduce(logits, 1) - chosen))
