"""Nodes with bodies, and plans that wait for sizes. `exported_models` has more."""

import numpy as np
import pytest
from exported_models import assert_agrees, body, normal, op
from onnx import helper, parser
from onnx_models import make_model

import demitasse as dt

X, FLAG = normal(1, 4), np.array(True)


def load(nodes, inputs, constants=None, **options):
    return dt.load(make_model(nodes, inputs, None, constants).SerializeToString(), **options)


def choice(condition, first, second, output="y"):
    branches = [body([own], own.output[0]) for own in (first, second)]
    return op("If", condition, output, then_branch=branches[0], else_branch=branches[1])


def test_a_branch_that_sizes_or_constants_choose_is_no_step():
    nodes = [op("Shape", "x", "rows", end=1), op("Equal", "rows,one", "is_one")]
    nodes += [choice("is_one", op("Squeeze", "x,first", "a"), op("Abs", "x", "b"), "z")]
    nodes += [choice("yes", op("MatMul", "z,w", "a"), op("Neg", "z", "b"))]
    constants = {"one": np.int64([1]), "first": np.int64([0]), "yes": FLAG, "w": normal(4, 3)}
    model = make_model(nodes, {"x": ("f4", ("rows", 4))}, None, constants)
    steps = assert_agrees(model, *({"x": normal(rows, 4)} for rows in (3, 1, 5, 1)))
    assert steps == ["Abs", "MatMul"]


@pytest.mark.parametrize(("kind", "shape"), [("MatMul", (1024, 1024)), ("Conv", (1024, 1024, 1))])
def test_branches_share_the_outer_weights(kind, shape):
    feeds = {"x": normal(1, *shape[1:]), "flag": FLAG}
    layers = [op(kind, "x,w", name) for name in "abcd"]
    nodes = [choice("flag", *layers[:2], "z"), choice("flag", *layers[2:], "u"), op("Sub", "z,u")]
    # The weights take 4 MiB, and loading them takes three copies for a while.
    model = load(nodes, feeds, {"w": normal(*shape)}, max_memory=14 << 20)
    for flag in True, False:
        assert not model.run(feeds | {"flag": np.array(flag)})["y"].any()


def test_what_only_one_branch_reads_waits_for_it():
    nodes = [op("Exp", "x", "own"), op("Neg", "x", "shared"), op("Add", "own,shared", "sum")]
    nodes += [choice("flag", op("Abs", "sum", "a"), op("Relu", "shared", "b"))]
    feeds = {"x": normal(3, 4), "flag": FLAG}
    model = make_model(nodes, feeds)
    assert_agrees(model, feeds, feeds | {"flag": np.array(False)})
    loaded = dt.load(model.SerializeToString())
    steps = loaded.profile(feeds | {"flag": np.array(False)})
    assert not any("Exp" in step.operator for step in steps)
    np.testing.assert_allclose(loaded.run(feeds, ["own"])["own"], np.exp(feeds["x"]), rtol=1e-5)


def test_layers_after_a_size_that_depends_on_values_are_fused():
    nodes = [
        op("Greater", "keep,zero", "m"),
        op("NonZero", "m", "at"),
        op("Gather", "x,at", "rows"),
    ]
    nodes += [op("MatMul", "rows,w", "h"), op("Relu", "h", "r"), op("Shape", "x", "s", start=1)]
    nodes += [op("Concat", "open,s", "shape", axis=0), op("Reshape", "r,shape", allowzero=0)]
    constants = {"zero": np.float32(0), "w": normal(4, 4), "open": np.int64([-1])}
    feeds = [{"x": normal(9, 4), "keep": normal(9) + shift} for shift in (0, 1, 9, -1)]
    model = make_model(nodes, feeds[0], None, constants)
    assert_agrees(model, *feeds)
    steps = [step.operator for step in dt.load(model.SerializeToString()).profile(feeds[0])]
    assert "MatMul" in steps
    assert "Relu" not in steps


def test_bodies_in_a_function_and_calls_in_a_body():
    call = helper.make_node("Twice", ["x"], ["a"], domain="own")
    model = make_model(
        [choice("flag", call, op("Neg", "x", "b")), call], {"x": X, "flag": FLAG}, ["y"]
    )
    del model.graph.node[1]  # It was there only to have its domain imported.
    nodes = [op("Constant", "", "n", value_int=2)]
    nodes += [op("Loop", "n,,u", "v", body=body([op("Add", "old,u", "new")], "go,new", "i,go,old"))]
    model.functions.append(
        helper.make_function("own", "Twice", ["u"], ["v"], nodes, model.opset_import)
    )
    y = dt.load(model.SerializeToString()).run({"x": X, "flag": FLAG})["y"]
    np.testing.assert_allclose(y, 3 * X)


def test_a_loop_with_no_turns():
    turn = body([op("Neg", "old", "new")], "go,new,new", "i,go,old")
    feeds = {"x": X, "turns": np.array(0)}
    outputs = load([op("Loop", "turns,,x", "y,parts", body=turn)], feeds).run(feeds)
    np.testing.assert_array_equal(outputs["y"], X)
    assert outputs["parts"].shape == (0, 1, 4)


def test_an_endless_loop_meets_the_limits():
    def endless(nodes, results, outputs):
        loop = op("Loop", ",,x", outputs, body=body(nodes, results, "i,go,old"))
        return load([loop], {"x": X}, max_memory=1 << 16)

    with pytest.raises(TimeoutError):
        endless([], "go,old", "y").run({"x": X}, timeout=0.05)
    with pytest.raises(TimeoutError):
        endless([op("Neg", "old", "new")], "go,new", "y").run({"x": X}, timeout=0.3)
    with pytest.raises(MemoryError, match="scan output"):
        endless([], "go,old,old", "y,parts").run({"x": X})
    with pytest.raises(MemoryError):
        endless([op("Concat", "old,old", "new", axis=0)], "go,new", "y").run({"x": X})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([choice("flag", op("Det", "x", "a"), op("Einsum", "x", "b"))], "supported: Det, Einsum"),
        ([op("Scan", "x", body=body([op("Det", "x", "a")], "a"))], "supported: Det, Scan"),
        ([op("If", "flag", then_branch=body([], "x"))], '"else_branch" is missing'),
        ([op("If", "flag", then_branch=body([], "x,x"), else_branch=body([], "x"))], "2 outputs"),
        ([op("Loop", ",,x", body=body([], "go,x", "i,go"))], "has 2 inputs, but must have 3"),
        ([choice("flag", op("Neg", "x", "a"), op("Neg", "a", "b"))], 'defines its input "a"'),
        ([choice("flag", op("Neg", "y", "a"), op("Neg", "x", "b"))], "cycle"),
        ([choice("flag", op("Neg", "x", "a"), op("Neg", "a <body 1>", "b"))], "must not contain"),
    ],
)
def test_a_bad_body_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        load(nodes, {"x": X, "flag": FLAG})


@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_a_loop_that_sums_bags_takes_a_table_of_any_type(dtype):
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        bags ({dtype}[5, 3] table, int64[4] keys, int64[2] starts, int64[2] ends)
        => ({dtype}[2, 3] y) <int64 count = {{2}}, bool yes = {{1}}, int64[1] zero = {{0}}> {{
            y = Loop(count, yes) <body = bag (int64 i, bool on) => (bool again, {dtype}[3] sum) {{
                start = Gather(starts, i)
                end = Gather(ends, i)
                first = Unsqueeze(start, zero)
                last = Unsqueeze(end, zero)
                own = Slice(keys, first, last, zero)
                rows = Gather(table, own)
                sum = ReduceSum <keepdims = 0> (rows, zero)
                again = Identity(yes)
            }}>
        }}
    """)
    table = np.arange(15, dtype="f4" if dtype == "float" else "i8").reshape(5, 3)
    lists = {"keys": [0, 1, 4, 2], "starts": [0, 2], "ends": [2, 4]}
    feeds = {"table": table} | {name: np.int64(own) for name, own in lists.items()}
    loaded = dt.load(model.SerializeToString())
    np.testing.assert_array_equal(loaded.run(feeds)["y"], table[[0, 4]] + table[[1, 2]])
    assert any(step.operator == "Loop" for step in loaded.steps(feeds)) == (dtype == "int64")
