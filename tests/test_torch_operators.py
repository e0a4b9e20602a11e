"""The operators of `demitasse.torch`, against the same jobs done with PyTorch's own."""

import doctest
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from versions import is_older

import demitasse.torch as dtt

torch.set_num_threads(1)


def floats(*shape, dtype=torch.float64):
    """Between 1 and 2, and so safe to divide by."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, dtype=dtype, generator=generator) + 1).requires_grad_()


def plain_decode(codebook, codes):
    return codebook.flatten()[codes.long()].float()


def plain_scatter(x, index, updates, overwrite=True):
    rows = index.flatten().tolist()
    y = x.clone()
    y[rows] = 0
    for row, update in zip(rows, updates.reshape(len(rows), *x.shape[1:]), strict=True):
        y[row] = update if overwrite else y[row] + update
    return y


def plain_scatter_nd_add(x, index, updates):
    return x.index_put(index.unbind(-1), updates, accumulate=True)


def plain_embedding_bag(table, keys, lengths, weights=None, mode="sum"):
    offsets = lengths.cumsum(0) - lengths
    return torch.nn.functional.embedding_bag(
        keys, table, offsets, mode=mode, per_sample_weights=weights
    )


def gather(keys, *parts):
    return dtt.gather_by_key(keys, parts)


def plain_gather(keys, *parts):
    return torch.cat(parts)[(keys % len(parts)).argsort(stable=True).argsort()]


def partition(keys, *extras):
    return sum(dtt.partition(keys, *extras, shards=3, pack=True), ())


def plain_partition(keys, *extras):
    return tuple(x[keys % 3 == shard] for shard in range(3) for x in (keys // 3, *extras))


def lengths_partition(lengths, keys, extra):
    return sum(dtt.lengths_partition(lengths, keys, extra, shards=2), ())


def plain_lengths_partition(lengths, keys, extra):
    bags = torch.repeat_interleave(lengths)
    masks = [keys % 2 == shard for shard in range(2)]
    return sum(
        (
            (bags[mask].bincount(minlength=len(lengths)).int(), keys[mask], extra[mask])
            for mask in masks
        ),
        (),
    )


class Case(NamedTuple):
    ours: Callable
    plain: Callable
    inputs: tuple


def case(ours, plain, *inputs, **options):
    return Case(partial(ours, **options), partial(plain, **options), inputs)


KEYS, LENGTHS = tensor([3, 0, 3, 4, 1]), tensor([2, 0, 3])
CODES = tensor([[3, 0, 3], [1, 3, 0]], dtype=torch.uint8)
ROWS, NOTHING = tensor([3, 0, -1]), tensor([], dtype=torch.int64)
POINTS = tensor([[[1, 2], [0, 0]], [[1, -1], [1, 0]]])

SCATTER = (dtt.scatter, plain_scatter)
BAG = (dtt.embedding_bag, plain_embedding_bag)
CASES = {
    "decode": case(dtt.decode, plain_decode, floats(2, 2, dtype=torch.float32), CODES),
    "decode float64": case(dtt.decode, plain_decode, floats(4), CODES.int()),
    "scatter": case(*SCATTER, floats(4, 2), ROWS, floats(3, 2)),
    "scatter sum": case(*SCATTER, floats(4, 2), ROWS[:, None], floats(3, 2), overwrite=False),
    "scatter one": case(*SCATTER, floats(4, 2), tensor(1), floats(2)),
    "scatter none": case(*SCATTER, floats(4, 2), NOTHING, floats(0, 2)),
    "scatter_nd_add": case(
        dtt.scatter_nd_add, plain_scatter_nd_add, floats(2, 3, 2), POINTS, floats(2, 2, 2)
    ),
    "bag": case(*BAG, floats(6, 2), KEYS, LENGTHS),
    "bag mean": case(*BAG, floats(6, 2), KEYS, LENGTHS, mode="mean"),
    "bag weighted": case(*BAG, floats(6, 2), KEYS, LENGTHS, floats(5)),
    "bag frozen": case(*BAG, floats(6, 2).detach(), KEYS, LENGTHS, floats(5)),
    "gather": case(gather, plain_gather, KEYS, floats(3, 2), floats(2, 2), floats(0, 2)),
    "partition": case(
        partition, plain_partition, POINTS[0], floats(2, 2, 3), floats(2, 2).detach(), POINTS[1]
    ),
    "partition keys": case(partition, plain_partition, KEYS),
    "lengths_partition": case(lengths_partition, plain_lengths_partition, LENGTHS, KEYS, floats(5)),
    "add": case(dtt.add, torch.add, floats(2, 1), floats(3)),
    "add alike": case(dtt.add, torch.add, floats(2, 3), floats(2, 3)),
    "add empty": case(dtt.add, torch.add, floats(0, 3), floats(3)),
    "subtract": case(dtt.subtract, torch.subtract, floats(2, 3), floats(3)),
    "multiply": case(dtt.multiply, torch.multiply, floats(2, 1), floats(3)),
    "multiply scalars": case(dtt.multiply, torch.multiply, floats(), floats()),
    "divide": case(dtt.divide, torch.divide, floats(), floats(2, 3)),
    "numbers": case(
        lambda x: dtt.divide(1, dtt.add(x, 0.1)), lambda x: 1 / (x + 0.1), floats(2, 3)
    ),
}


def cases(*names):
    names = names or list(CASES)
    return pytest.mark.parametrize(Case._fields, [CASES[name] for name in names], ids=names)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def results_and_gradients(function, inputs):
    results = as_tuple(function(*inputs))
    sources = [x for x in inputs if x.requires_grad]
    if not sources:
        return results
    # The offset gives each element its own gradient, whatever the function computes.
    loss = sum((y + torch.arange(y.numel()).reshape(y.shape)).square().sum() for y in results)
    return results, torch.autograd.grad(loss, sources, materialize_grads=True)


@cases()
def test_results_and_gradients_match_pytorch(ours, plain, inputs):
    assert_close(results_and_gradients(ours, inputs), results_and_gradients(plain, inputs))


@cases(*(name for name in CASES if name != "partition keys"))
@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
def test_gradients_match_finite_differences(ours, plain, inputs):
    # `decode` rounds to float32, but is linear, so a long step loses nothing.
    step = 0.25 if ours.func is dtt.decode else 1e-6

    kept = [at for at, y in enumerate(as_tuple(ours(*inputs))) if y.requires_grad]

    def differentiable(*inputs):
        results = as_tuple(ours(*inputs))
        return tuple(results[at] for at in kept)

    assert torch.autograd.gradcheck(differentiable, inputs, eps=step)


def spread_out(x):
    """The same values, with gaps between them, and the axes stored in the opposite order."""
    axes = tuple(reversed(range(x.dim())))
    wide = torch.stack([x.detach().permute(axes)] * 2, dim=-1)
    return wide[..., 1].permute(axes).requires_grad_(x.requires_grad)


def repeated(x):
    """One value, at every position."""
    return x.new_full((), 1.5).expand(x.shape).requires_grad_() if x.requires_grad else x


@cases()
@pytest.mark.parametrize("lay_out", [spread_out, repeated])
def test_any_strides_will_do(ours, plain, inputs, lay_out):
    inputs = [lay_out(x) for x in inputs]
    assert_close(results_and_gradients(ours, inputs), results_and_gradients(plain, inputs))


@cases("decode", "scatter", "scatter_nd_add", "bag weighted", "gather", "add", "multiply")
def test_a_gradient_may_have_stride_zero(ours, plain, inputs):
    sources = [x for x in inputs if x.requires_grad]
    actual, expected = (torch.autograd.grad(f(*inputs).sum(), sources) for f in (ours, plain))
    assert_close(actual, expected)


class Recorder(TorchDispatchMode):
    """Lists the calls to our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "demitasse":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


# Tracing is slow, so it gets only as many cases as reach every operator.
TRACED = (
    *("decode", "scatter", "scatter_nd_add", "bag weighted", "gather", "partition"),
    *("lengths_partition", "add alike", "subtract", "multiply", "divide"),
)


@cases(*TRACED)
def test_every_operator_passes_opcheck(ours, plain, inputs):
    with Recorder() as recorder:
        results_and_gradients(ours, inputs)
    assert recorder.calls
    for operator, args in recorder.calls:
        if operator.name().endswith("_grad"):
            args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(operator, tuple(args))


@cases(*TRACED, "bag frozen", "numbers")
def test_the_whole_graph_compiles(ours, plain, inputs):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: ours(*x), fullgraph=True, backend="aot_eager")
    captures = ours.func in (partition, lengths_partition) and is_older("torch", "2.10")
    with torch._dynamo.config.patch({"capture_scalar_outputs": True} if captures else {}):
        actual = results_and_gradients(compiled, inputs)
    assert_close(actual, results_and_gradients(plain, inputs))


def test_a_partition_is_right_even_where_it_breaks_the_graph():
    def doubled(keys, x):
        return dtt.gather_by_key(keys, [2 * part for _, part in dtt.partition(keys, x, shards=2)])

    torch.compiler.reset()
    compiled = torch.compile(doubled, backend="aot_eager")
    for keys in [torch.tensor([1, 2, 3]), torch.tensor([2, 4, 7])]:
        assert_close(compiled(keys, keys / 2), keys / 1)


def test_one_compiled_graph_serves_every_size():
    def lookup(codebook, codes, keys, lengths):
        return dtt.multiply(dtt.embedding_bag(dtt.decode(codebook, codes), keys, lengths), 2)

    compiled = torch.compile(lookup, fullgraph=True, dynamic=True, backend="aot_eager")
    for bags, stance in [(5, "default"), (7, "fail_on_recompile")]:
        keys, lengths = torch.arange(2 * bags) % 2, torch.full((bags,), 2)
        inputs = (floats(4, dtype=torch.float32), CODES, keys, lengths)
        with torch.compiler.set_stance(stance):
            actual = results_and_gradients(compiled, inputs)
        assert_close(actual, results_and_gradients(lookup, inputs))


def test_a_table_can_have_a_sparse_gradient():
    table = floats(6, 2)
    dtt.embedding_bag(table, KEYS.int(), LENGTHS, mode="mean", sparse=True).sum().backward()
    assert table.grad.is_sparse
    expected = torch.autograd.grad(
        plain_embedding_bag(table, KEYS, LENGTHS, mode="mean").sum(), table
    )
    assert_close(table.grad.to_dense(), expected[0])


def test_only_an_extra_that_needs_a_gradient_passes_one_on():
    [shard] = dtt.partition(KEYS, floats(5), floats(5).detach(), shards=1)
    assert [x.requires_grad for x in shard] == [False, True, False]


@cases()
def test_another_device_is_refused(ours, plain, inputs):
    for at in range(len(inputs)):
        moved = [x.to("meta") if index == at else x for index, x in enumerate(inputs)]
        with pytest.raises(TypeError, match="is on device meta, but must be on the CPU"):
            ours(*moved)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dtt.decode([1.0], CODES), TypeError, "codebook is of type list"),
        (lambda: dtt.decode(floats(3), CODES), IndexError, "is 3, but"),
        (lambda: dtt.add(floats(2).bfloat16(), 1), TypeError, "a is torch.bfloat16"),
        (lambda: dtt.add(1, floats(2).to_sparse()), TypeError, "b has layout torch.sparse_coo"),
        (lambda: dtt.add(floats(2), floats(2).float()), TypeError, "float32"),
        (lambda: dtt.add(floats(2), floats(3)), ValueError, "broadcast"),
        (lambda: dtt.add(KEYS, 0.5), TypeError, "b is 0.5, but must be an integer"),
        (lambda: dtt.add(-1, CODES), ValueError, "a is -1, but must fit"),
        (lambda: dtt.add(1, 2), TypeError, "neither a nor b"),
        (lambda: dtt.gather_by_key(KEYS, []), ValueError, "parts is empty"),
        (lambda: dtt.partition(KEYS, shards=0), ValueError, "shards is 0"),
        (lambda: dtt.embedding_bag(floats(6), KEYS, LENGTHS, mode="max"), ValueError, "mode is"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def docstrings():
    names = {**vars(dtt), "torch": torch}
    for name in dtt.__all__:
        found = doctest.DocTestFinder().find(getattr(dtt, name), name, globs=names)
        yield from (docstring for docstring in found if docstring.examples)


@pytest.mark.parametrize("docstring", list(docstrings()), ids=lambda docstring: docstring.name)
def test_the_examples_in_docstrings_hold(docstring):
    assert doctest.DocTestRunner().run(docstring).failed == 0


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_package_alone_does_not_import_torch():
    assert python("import demitasse, sys; print('torch' in sys.modules)").stdout == "False\n"


def test_a_missing_torch_is_explained():
    done = python("import sys; sys.modules['torch'] = None; import demitasse.torch")
    assert "ModuleNotFoundError: demitasse.torch needs PyTorch" in done.stderr
