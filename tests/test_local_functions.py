"""A model's own functions, against ONNX Runtime and NumPy."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import AttributeProto, defs, helper
from onnx_models import make_model, node

import demitasse as dt

X = np.float32([[[-2, 1], [3, -4]]])


def call(name, inputs="x", outputs="y", **attributes):
    return node(name, inputs.split(","), outputs.split(","), domain="local", **attributes)


def function(name, body, inputs="x", outputs="y", opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    names = inputs.split(","), outputs.split(",")
    return helper.make_function("local", name, *names, body, opsets, **options)


def referring(made, **references):
    for name, outer in references.items():
        made.attribute.add(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT)
    return made


def serialize(nodes, functions, outputs=None):
    model = make_model(nodes, {"x": X}, outputs)
    model.ir_version = 10
    model.functions.extend(functions)
    return model.SerializeToString()


def run(nodes, functions, outputs=None):
    return list(dt.load(serialize(nodes, functions, outputs)).run({"x": X}).values())


def test_nested_calls_with_references_and_defaults():
    leak = function(
        "Leak",
        [referring(node("LeakyRelu", ["x"], ["t"]), alpha="slope"), node("Add", ["t", "t"], ["y"])],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    body = [referring(call("Leak", "x", "t"), slope="first"), call("Leak", "t", "y")]
    functions = [function("Twice", body, attributes=["first"]), leak]
    nodes = [call("Twice", "x", "t", first=0.125), call("Leak", "t", "y", slope=3.0)]
    [want] = onnxruntime.InferenceSession(serialize(nodes, functions)).run(None, {"x": X})
    np.testing.assert_array_equal(run(nodes, functions)[0], want)
    # A reference to nothing leaves the inner function its default.
    np.testing.assert_array_equal(run([call("Twice")], functions)[0], np.where(X < 0, X, 4 * X))


def test_inputs_and_outputs_may_be_left_out_or_passed_through():
    clip = function("F", [node("Clip", ["x", "low"], ["y"])], "x,low", "y,x,y")
    nodes = [call("F", "x", "a,b,c"), call("F", "x,", ",d")]
    for output in run(nodes, [clip], list("abcd")):
        np.testing.assert_array_equal(output, X)


def test_a_body_has_its_own_names_and_opset():
    body = [node("Neg", ["x"], ["t"]), node("Softmax", ["t"], ["y"])]
    nodes = [node("Abs", ["x"], ["f/t"]), call("F", "f/t", "y")]
    nodes[1].name = "f"
    [y] = run(nodes, [function("F", body, opset=11)])
    np.testing.assert_allclose(y, np.exp(-abs(X)) / np.exp(-abs(X)).sum(), rtol=1e-6)


def test_overloads():
    functions = [function("F", [node(op, ["x"], ["y"])], overload=op) for op in ("Abs", "Neg")]
    np.testing.assert_array_equal(run([call("F", overload="Neg")], functions)[0], -X)


def chain(length, calls):
    """Functions that each call the next so many times."""
    functions = [function(f"F{length}", [node("Neg", ["x"], ["y"])])]
    for index in range(length):
        body = [call(f"F{index + 1}", "x", output) for output in "yz"[:calls]]
        functions.append(function(f"F{index}", body))
    return functions


NEGATE = chain(0, 1)


@pytest.mark.parametrize(
    ("made", "functions", "message"),
    [
        (call("F"), [function("F", [call("F")])], r"local\.F calls itself"),
        (call("F"), [function("F", [call("G")]), function("G", [call("F")])], "calls itself"),
        (call("F0"), chain(80, 2), "functions expand to at least"),
        (call("F0"), chain(200, 1), "101 calls deep, but the limit is 100"),
        (call("F0"), NEGATE * 2, '"F0" is defined twice'),
        (call("F0", "x,x"), NEGATE, "inputs is 2, but must be at most 1"),
        (call("F0", "x", "y,z"), NEGATE, "outputs is 2, but must be at most 1"),
        (call("F0", alpha=1), NEGATE, '"alpha" is given, but the function does not take it'),
        (referring(call("F0"), alpha="beta"), NEGATE, "is not in a function"),
        (call("F"), [function("F", [node("Neg", ["x"], ["y"])], "a")], 'defines its input "y/x"'),
        (call("F"), [function("F", [call("G")])], r"not supported: local\.G$"),
    ],
)
def test_bad_functions(made, functions, message):
    with pytest.raises(ValueError, match=message):
        run([made], functions)


def test_copies_of_a_body_count_as_memory():
    functions = chain(10, 2)
    functions[0] = function("F10", [node("Constant", [], ["y"], value_ints=range(10_000))])
    with pytest.raises(MemoryError, match="expanding the function"):
        dt.load(serialize([call("F0")], functions), max_memory=1 << 20)


def standard_names():
    """Each supported standard operator that came after opset 7, with its first opset."""
    page = (Path(__file__).parent.parent / "docs/operators.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+)`", page))
    first = {}
    for schema in defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.name in listed:
            first[schema.name] = min(schema.since_version, first.get(schema.name, 1000))
    return [(name, opset) for name, opset in sorted(first.items()) if opset > 7]


def negated_by_a_function_named(name, opset):
    body = helper.make_function(
        "", name, ["a"], ["b"], [node("Neg", ["a"], ["b"])], [helper.make_opsetid("", opset)]
    )
    model = make_model([node(name, ["x"], ["y"])], {"x": X}, opset=opset)
    model.functions.append(body)
    return dt.load(model.SerializeToString()).run({"x": X})["y"]


def test_a_function_runs_where_the_opset_lacks_its_name():
    later = [(name, opset - 1) for name, opset in standard_names()]
    assert ("Gelu", 19) in later
    for name, opset in [*later, ("Trunc", 17), ("SimplifiedLayerNormalization", 23)]:
        np.testing.assert_array_equal(negated_by_a_function_named(name, opset), -X, name)


def test_the_operator_runs_where_the_opset_has_it():
    np.testing.assert_array_equal(negated_by_a_function_named("Sign", 9), np.sign(X))
