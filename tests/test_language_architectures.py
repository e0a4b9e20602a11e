"""Each architecture against transformers, on random weights that are laid out as GGUF has them."""

import numpy as np
import pytest
import torch
import transformers
from gguf_files import TOKENS, distance, write

import demitasse as dt

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
OWN_NAMES = {
    "gemma3": {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    "qwen35": {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
    },
}
FAMILIES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma3": "Gemma3",
    "qwen35": "Qwen3_5",
    "bitnet-b1.58": "BitNet",
    "bitnet": "BitNet",
}


def rope(kind="default", base=1e4, **more):
    return {"rope_type": kind, "rope_theta": base, **more}


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
DELTA_NET = {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SSM = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 96,
    "full_attention_interval": 4,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
}
# The architecture, then what is unusual as transformers says it, and as GGUF does.
CASES = {
    "llama": ("llama", {}, {}),
    "llama with a head for each query": ("llama", {"num_key_value_heads": 4}, {}),
    "llama with divided frequencies": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": rope("llama3", 5e5, factor=8.0, **LLAMA3)},
        {"rope.freq_base": 5e5},
    ),
    "llama with linear scaling": ("llama", {"rope_parameters": rope("linear", factor=8.0)}, LINEAR),
    "qwen2": ("qwen2", {}, {}),
    "qwen3 with YaRN": (
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=128),
        },
        {
            "rope.freq_base": 1e6,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 128,
        },
    ),
    "gemma3": (
        "gemma3",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "num_hidden_layers": 7,
            "sliding_window": 16,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": rope("linear", 1e6, factor=8.0),
                "sliding_attention": rope(),
            },
        },
        {"rope.freq_base": 1e6, "attention.sliding_window": 16, "final_logit_softcapping": 3.0}
        | LINEAR,
    ),
    "qwen35": ("qwen35", DELTA_NET, SSM),
    "qwen35 with joined projections": ("qwen35", DELTA_NET, SSM),
    "bitnet-b1.58": ("bitnet-b1.58", {"tie_word_embeddings": True, "rope_parameters": rope()}, {}),
    "bitnet": ("bitnet", {"hidden_act": "silu", "rope_parameters": rope()}, {}),
}


def random_network(architecture, options):
    """Norms and biases are far from their defaults, so that leaving one out shows."""
    torch.manual_seed(0)
    kind = getattr(transformers, f"{FAMILIES[architecture]}ForCausalLM")
    network = kind(kind.config_class(**SIZES | options)).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.normal_(-1, 0.5)  # a memory that lasts some tokens
        elif parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return network


def gguf_name(architecture, path):
    parts = path.removeprefix("model.").split(".")
    prefix, parts = (f"blk.{parts[1]}.", parts[2:]) if parts[0] == "layers" else ("", parts)
    suffix = f".{parts.pop()}" if parts[-1] in ("weight", "bias") else ""
    own = OWN_NAMES.get(architecture, {}).get(".".join(parts))
    return prefix + (own or NAMES.get(parts[-1], parts[-1])) + suffix


def regrouped(rows, *groups):
    """Cut the rows into `groups`, and swap the last two levels of those."""
    cut = rows.reshape(*groups, -1, *rows.shape[1:])
    return cut.swapaxes(len(groups) - 2, len(groups) - 1).reshape(rows.shape)


def converted(architecture, name, array, head):
    def tiled(rows):
        """DeltaNet's heads of values take turns among the heads of keys."""
        return regrouped(rows, 2, 3)

    stem = name.removesuffix(".weight").split(".", 2)[-1]
    if architecture == "llama" and stem in ("attn_q", "attn_k"):
        return regrouped(array, len(array) // head, 2, head // 2)
    if architecture in ("gemma3", "qwen35") and stem.endswith("norm") and stem != "ssm_norm":
        return array + 1
    if stem in ("attn_qkv", "ssm_conv1d"):
        return np.concatenate([array[:64], tiled(array[64:])]).squeeze()
    if stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias"):
        return tiled(array)
    if stem == "ssm_a":
        return -np.exp(tiled(array))
    return tiled(array.T).T if stem == "ssm_out" else array


def join(tensors, joined, *parts):
    for layer in range(3):
        arrays = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
        tensors[f"blk.{layer}.{joined}.weight"] = np.concatenate(arrays)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A file, and transformers' logits for TOKENS."""
    architecture, options, settings = CASES[request.param]
    network = random_network(architecture, options)
    config, head = network.config, options.get("head_dim", 16)
    named = {gguf_name(architecture, path): p.numpy() for path, p in network.named_parameters()}
    tensors = {name: converted(architecture, name, array, head) for name, array in named.items()}
    if "divided" in request.param:
        plain = 5e5 ** -(np.arange(0, head, 2) / head)
        tensors["rope_freqs.weight"] = np.float32(plain / network.model.rotary_emb.inv_freq.numpy())
    if "joined" in request.param:
        join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": 512,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": options.get("head_dim"),
        "attention.value_length": options.get("head_dim"),
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    expected = network(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    return write(path, architecture, sizes | settings, tensors), expected


def test_the_logits_are_those_of_transformers(case):
    path, expected = case
    logits = dt.LanguageModel(path).session().feed(TOKENS, all_logits=True)
    # The cache is float16.
    assert distance(logits, expected) < 3e-3


def test_the_logits_are_the_same_bits_however_the_tokens_are_fed(case):
    whole = dt.LanguageModel(case[0], threads=1).session().feed(TOKENS, all_logits=True)
    session = dt.LanguageModel(case[0], threads=3).session()
    session.feed(TOKENS[:20] + TOKENS[:40])
    session.rewind(20)
    parts = [session.feed(TOKENS[20:60], all_logits=True)]
    parts += [session.feed([token])[None] for token in TOKENS[60:]]
    np.testing.assert_array_equal(np.concatenate(parts), whole[20:])
    session.rewind(67)
    np.testing.assert_array_equal(session.feed(TOKENS[67:]), whole[-1])
    assert session.tokens == TOKENS
