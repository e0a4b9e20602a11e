"""Reading Caffe2 nets: the text form against Python's protobuf, and damaged files."""

import contextlib
import random
import re

import pytest
from caffe2_nets import NetDef, net, op
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import demitasse as dt


def results(file):
    outputs = dt.load(file).run({})
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in outputs.items()}


def assert_read_as_protobuf_does(text):
    parsed = text_format.Parse(text, NetDef(), allow_unknown_field=True)
    assert results(text.encode()) == results(parsed.SerializeToString())


def filler(kind, count, values):
    shape = f'arg {{ name: "shape" ints: {count} }}'
    return f'op {{ type: "{kind}" output: "y" {shape} arg {{ name: "values" {values} }} }}'


@given(
    name=st.text(min_size=1),
    floats=st.lists(st.floats(width=32, allow_nan=False)),
    ints=st.lists(st.integers(-(2**63), 2**63 - 1)),
    data=st.binary(),
    style=st.fixed_dictionaries(
        dict.fromkeys(
            ["as_one_line", "as_utf8", "pointy_brackets", "use_short_repeated_primitives"],
            st.booleans(),
        )
    ),
)
def test_whatever_protobuf_prints_is_read_back(name, floats, ints, data, style):
    message = NetDef(
        name=name,
        device_option={"device_type": 1},
        op=[
            op("GivenTensorFill", "", "f", shape=[len(floats)], values=floats),
            op("GivenTensorInt64Fill", "", "i", shape=[len(ints)], values=ints),
            op("GivenTensorByteStringToUInt8Fill", "", "b", shape=[len(data)], values=[data]),
        ],
    )
    message.op[0].output[0] += name
    message.op[1].engine = "CUDNN"
    message.op[2].arg.add(name="body").n.op.add(type="Unheard", is_gradient_op=True)
    read = results(text_format.MessageToString(message, **style).encode())
    assert read == results(message.SerializeToString())
    assert (read["b"][2], read["f" + name][1]) == (data, (len(floats),))


@pytest.mark.parametrize(
    "text",
    [
        filler("GivenTensorFill", 7, "floats: [1, -.5, 2., 1e-3, 1E+2f, 3f, 1e-50]"),
        filler("GivenTensorFill", 5, "floats: [inf, -inf, Infinity, -0, 0.1234567890123456789]"),
        filler("GivenTensorFill", 2, "floats: [] floats: 1; floats: [2],"),
        filler("GivenTensorInt64Fill", 5, "ints: [0, -0x1F, 017, 0XaB, -9223372036854775808]"),
        filler("GivenTensorByteStringToUInt8Fill", 9, r"""strings: 'a"' "b'#" '\x41\0\377\n'"""),
        filler("GivenTensorByteStringToUInt8Fill", 9, r'strings: "\a\b\f\r\t\v\\\1234"'),
        filler("GivenTensorByteStringToUInt8Fill", 8, r'strings: "é\u00e9\U0001F600"'),
        '# a "comment\r\nop: < type: "Constant" # here too\r\n "Fill" output: "y" >\r\n',
        'op: [{ type: "ConstantFill", output: "a" }, <type: "ConstantFill"; output: "b">]',
        'new: -1.5e-3 op { type: "ConstantFill" newer { a: B c: "}" d < e: 1 > } output: "y" }',
    ],
)
def test_text_written_by_hand_is_read_as_protobuf_does(text):
    assert_read_as_protobuf_does(text)


def test_a_byte_order_mark_and_extensions_are_passed_over():
    text = b'op { type: "ConstantFill" output: "y" }'
    assert results(b"\xef\xbb\xbf[a.b/c.d] { e: [1, 2] } " + text) == results(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op {\n  type: Relu\n}", 'line 2, column 9: expected a quoted string, but found "Relu"'),
        ('name: "é" op {', "line 1, column 15: expected '}', but found the end of the file"),
        ("op { >", "line 1, column 6: expected a field's name"),
        ('\r\nname: "a\nb"', "line 2, column 7: the string does not end on its line"),
        (r'name: "\400"', "line 1, column 8: the escape is not valid"),
        (r'name: "\377"', "line 1, column 7: a name is not UTF-8"),
        ("op { arg { i: 9223372036854775808 } }", "column 15: expected a 64-bit integer"),
        ("op { arg { f: 1.2.3 } }", "column 15: expected a number"),
        ("a {" * 100_000, "nested more than 100 deep"),
        ("<!DOCTYPE html>", "the file is not an ONNX model, nor a Caffe2 net in text form"),
        ('layer { type: "ReLU" }', "it has none of a net's fields"),
        ('op { output: "y" }', "operator 0 has no type"),
        ('op { type: "Copy" input: "x" }', "the node has no outputs"),
        ('op { type: "Copy" input: "" output: "y" }', "has a blob with no name"),
        ('external_output: "y"', 'nothing defines the output "y"'),
        ('op { type: "Up" } op { type: "Down" } op { type: "Up" }', "not supported: Down, Up"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_says_what_is_wrong_and_where(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        dt.load(text.encode())


@pytest.mark.parametrize("form", ["binary", "text"])
@pytest.mark.filterwarnings("ignore:.*unknown attribute")
def test_a_damaged_net_is_run_or_refused(form):
    whole = net(
        op("ConstantFill", "", "x", shape=[1, 2, 4, 4], value=1.0),
        op("GivenTensorFill", "", "w", shape=[1, 2, 1, 1], values=[1.0, -1.0]),
        op("QConv", "x w", "y", kernel=1, pads=[1, 1, 1, 1]),
        op("MaxPool", "y", "y", kernel=3, stride=2, legacy_pad=3),
        op("LRN", "y", "y scale", size=3, alpha=0.5, beta=0.75),
        op("Concat", "y scale", "z sizes", axis=1, add_axis=1),
        op("Split", "z", "a b", axis=1),
    )
    if form == "text":
        whole = text_format.MessageToString(NetDef.FromString(whole), as_one_line=True).encode()
    assert list(results(whole)) == ["sizes", "a", "b"]
    rng = random.Random(0)
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice(b'\x00\x01\x02\xff09-"\\{}')
        with contextlib.suppress(ValueError, TypeError, IndexError, MemoryError):
            results(damaged[: rng.choice([None, None, None, rng.randrange(len(whole))])])
