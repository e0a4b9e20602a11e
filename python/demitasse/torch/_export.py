"""From a module with codebooks to a compressed ONNX file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

import demitasse as dt
from demitasse.torch._codebooks import Decode
from demitasse.torch._tensors import array


def export_onnx(
    module: nn.Module,
    args: tuple[Any, ...],
    path: str | PathLike[str],
    *,
    activations: int | None = None,
    min_cosine: float = 0.9,
    **options: Any,
) -> None:
    """Write a module with codebooks as compressed ONNX, which holds the weights' values exactly.

    It is exported for inference, and left as it was. The file appears whole or not at all.

    Args:
        module: from `add_codebooks` or `load_codebooks`. Its other weights stay floats. Some
            layer with a codebook must be large enough for codes to save space.
        args: example inputs.
        path: the file to write.
        activations: 8 records that the layers may round their inputs, as for `demitasse.compress`.
        min_cosine: the least cosine that this rounding must keep, as for `demitasse.compress`.
        options: for `torch.onnx.export`, such as `input_names` and `dynamic_shapes`.
    """
    # They are slow to import, and only exporting needs them.
    from onnxscript import optimizer

    from demitasse.torch._block_nodes import store_blocks

    if not any(isinstance(part, Decode) for part in module.modules()):
        raise ValueError("the module has no codebooks, but must get some from add_codebooks")
    options.setdefault("verbose", False)
    with _plain_for_inference(module):
        # The exporter's optimizer would fold batch norm into the weights, which would then have
        # different values in each channel.
        program = torch.onnx.export(module, args, dynamo=True, optimize=False, **options)
    # Folding a transpose would make a second copy of tied weights.
    optimizer.fold_constants(
        program.model, should_fold=lambda node: False if node.op_type == "Transpose" else None
    )
    optimizer.remove_unused_nodes(program.model)
    # The exporter's notes and stack traces can outweigh the codes.
    graph = program.model.graph
    for item in (graph, *graph.all_nodes(), *graph.initializers.values()):
        item.metadata_props.clear()
    # Without a width, `compress` packs only what it can without loss.
    model = program.model_proto
    store_blocks(model, _matrices_in_blocks(module))
    dt.compress(model.SerializeToString(), path, activations=activations, min_cosine=min_cosine)


def _matrices_in_blocks(module: nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """The entries, codes and scales of each."""
    for chain in module.modules():
        if isinstance(chain, parametrize.ParametrizationList):
            decoder = chain[0]
            if isinstance(decoder, Decode) and decoder.scales is not None:
                entries = decoder.entries(chain.get_parameter("original"))
                yield array(entries), array(decoder.codes), array(decoder.scales)


@contextmanager
def _plain_for_inference(module: nn.Module) -> Iterator[None]:
    """For a while, put the module in evaluation mode, with parameters for its parametrizations.

    `remove_parametrizations` on a deep copy will not do: it edits a class that the two share.
    """
    with ExitStack() as undo:
        layers = list(module.modules())
        for layer in layers:
            undo.callback(setattr, layer, "training", layer.training)
        module.eval()
        # Tied weights have the same parameters and steps, and are stored once.
        values: dict[tuple[Any, ...], nn.Parameter] = {}
        for layer in filter(parametrize.is_parametrized, layers):
            chains, plain_class = (
                layer.parametrizations,
                parametrize.type_before_parametrizations(layer),
            )
            undo.callback(setattr, layer, "parametrizations", chains)
            undo.callback(setattr, layer, "__class__", type(layer))
            layer.__class__ = plain_class
            del layer.parametrizations
            for name, chain in chains.items():
                source = (*map(id, chain.parameters()), *map(id, chain))
                value = values.setdefault(source, nn.Parameter(chain().detach(), False))
                setattr(layer, name, value)
                undo.callback(delattr, layer, name)
        yield
