"""Trainable codebooks in place of a module's weights.

A codebook is a parametrization, so `layer.weight` still reads as a float tensor. In a state dict,
`layer.weight` becomes:

    layer.parametrizations.weight.original    the codebook, a parameter
    layer.parametrizations.weight.0.codes     the codes, a buffer
    layer.parametrizations.weight.0.scales    the scale of each block, a buffer, if there are blocks
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import demitasse as dt
from demitasse.torch._decode import decode
from demitasse.torch._tensors import array, check_tensor

_CODES_KEY = re.compile(r"(?P<prefix>(?:.*\.)?)parametrizations\.(?P<attribute>[^.]+)\.0\.codes")


# A codebook, its codes, and the scales of any blocks.
_Encoded = tuple[Tensor, Tensor, Tensor | None]


class Decode(nn.Module):
    """The parametrization, which turns a codebook into weights."""

    codes: Tensor
    scales: Tensor | None

    def __init__(self, codes: Tensor, scales: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def entries(self, codebook: Tensor) -> Tensor:
        """With blocks, the nearest that integer kernels can use. Gradients pass as they are."""
        if self.scales is None:
            return codebook
        reach = 32 if len(codebook) <= 16 else 128
        whole = (codebook.detach() * reach).round().clamp(-reach, min(reach, 127)) / reach
        return whole + (codebook - codebook.detach())

    def forward(self, codebook: Tensor) -> Tensor:
        weights = decode(self.entries(codebook), self.codes)
        if self.scales is None:
            return weights
        return (weights.unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None]).flatten(
            1
        )


def add_codebooks(
    module: nn.Module, bits: int | Mapping[str, int], *, blocks: bool = False
) -> None:
    """Replace weights by fixed codes and trainable codebooks, from `demitasse.encode`.

    Tied weights stay tied, and frozen ones frozen. Make the optimizer afterwards, since the
    codebooks are new parameters. A refused call leaves the module as it was.

    Args:
        module: it is changed in place. The weights must be float32, and on the CPU.
        bits: a width from 1 to 16 for every parameter of two or more axes, or a width for each of
            some parameters, by their names in `module.named_parameters()`.
        blocks: gives the matrices that `demitasse.encode_blocks` takes a fixed scale for each
            block, as `demitasse.compress` does. That is more faithful, and lets integer kernels
            run the exported file.

    >>> layer = torch.nn.Linear(64, 64, bias=False)
    >>> add_codebooks(layer, bits=2)
    >>> [parameter.shape for parameter in layer.parameters()], layer.weight.shape
    ([torch.Size([4])], torch.Size([64, 64]))
    """
    weights = _plain_parameters(module)
    if not isinstance(bits, Mapping):
        bits = {name: bits for name, weight in weights.items() if weight.dim() >= 2}
    if not bits:
        raise ValueError("there are no weights to encode, but there must be some")
    encoded: dict[Tensor, _Encoded] = {}
    widths: dict[Tensor, int] = {}
    for name, width in bits.items():
        weight = _find(weights, name)
        if widths.setdefault(weight, width) != width:
            raise ValueError(
                f"{name!r} has {width} bits, but is tied to weights of {widths[weight]}"
            )
        if weight not in encoded:
            encoded[weight] = _encode(name, weight, width, blocks)
    _install(module, encoded)


def load_codebooks(module: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Load the `state_dict()` of a module that has codebooks into one like it that has none yet.

    The module gets the same codebooks, and all other state as from `load_state_dict`.

    >>> tuned, fresh = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    >>> add_codebooks(tuned, bits=2)
    >>> load_codebooks(fresh, tuned.state_dict())
    >>> torch.equal(fresh.weight, tuned.weight)
    True
    """
    weights = _plain_parameters(module)
    # A copy keeps the attribute in which PyTorch records each layer's version.
    decoded = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    encoded = {}
    for match in filter(None, map(_CODES_KEY.fullmatch, state_dict)):
        name = match["prefix"] + match["attribute"]
        codebook_key = match.string.removesuffix("0.codes") + "original"
        if codebook_key not in decoded:
            raise ValueError(f"state_dict has codes for {name!r}, but lacks {codebook_key!r}")
        codebook, codes = decoded.pop(codebook_key), decoded.pop(match.string)
        scales = decoded.pop(match.string.removesuffix("codes") + "scales", None)
        decoded[name] = Decode(codes, scales)(codebook)
        scales = None if scales is None else scales.float().clone()
        encoded[_find(weights, name)] = codebook.detach().float().clone(), codes.clone(), scales
    if not encoded:
        raise ValueError("state_dict has no codebooks, but must come from a module with some")
    # PyTorch checks the names and the shapes.
    module.load_state_dict(decoded)
    _install(module, encoded)


def _plain_parameters(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that are not part of a parametrization, under all of their names."""
    named = module.named_parameters(remove_duplicate=False)
    return {name: value for name, value in named if "parametrizations" not in name.split(".")}


def _find(weights: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in weights:
        raise ValueError(f"the module has no parameter {name!r}, or it is parametrized already")
    weight = weights[name]
    check_tensor(repr(name), weight)
    if weight.dtype != torch.float32:
        raise TypeError(f"{name!r} is {weight.dtype}, but must be torch.float32")
    return weight


def _encode(name: str, weight: Tensor, bits: int, blocks: bool) -> _Encoded:
    try:
        if not (blocks and weight.dim() == 2 and weight.shape[1] % 16 == 0 and bits <= 8):
            codebook, codes = map(torch.from_numpy, dt.encode(array(weight), bits))
            return codebook, codes, None
        codebook, codes, scales = map(torch.from_numpy, dt.encode_blocks(array(weight), bits))
    except ValueError as error:
        raise ValueError(f"parameter {name!r}: {error}") from None
    # Entries of about 1 suit the usual learning rates. A power of two changes no weight.
    unit = 2 ** codebook.abs().max().log2().ceil()
    unit = unit if bits <= 4 else unit * 2 ** (8 - bits)
    return codebook / unit, codes, scales * unit


def _install(module: nn.Module, encoded: Mapping[Tensor, _Encoded]) -> None:
    """Put each weight's codebook and codes in every place that holds the weight."""
    replacements = {
        weight: (nn.Parameter(codebook, weight.requires_grad), Decode(codes, scales))
        for weight, (codebook, codes, scales) in encoded.items()
    }
    for owner in list(module.modules()):
        for name, weight in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in replacements:
                codebook, decoder = replacements[weight]
                setattr(owner, name, codebook)
                # `unsafe` only lets the weights differ in shape from the parameter.
                parametrize.register_parametrization(owner, name, decoder, unsafe=True)
