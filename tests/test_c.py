"""The C interface, installed from the build that is under test."""

import ctypes
import os
import shutil
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from gguf_files import TOKENS, random_model
from onnx_models import make_model, node

import demitasse as dt

ROOT = Path(__file__).resolve().parent.parent
DIGIT = [ROOT / "examples/digits/model.onnx", ROOT / "examples/digits/7.pgm"]
OK, INVALID, IO, BAD_MODEL, MEMORY, SHORT_BUFFER, BUG, TIMED_OUT = range(8)
FLOAT32 = 1

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's tools")


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
    )


class Input(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_size_t),
        ("shape", POINTER(c_size_t)),
        ("data", c_void_p),
        ("size", c_size_t),
    )


class Output(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("capacity", c_size_t),
        ("size", c_size_t),
        ("dtype", c_int32),
        ("rank", c_size_t),
        ("shape", c_size_t * 64),
    )


def tool(*command, **options):
    if not shutil.which(command[0]) and "CI" not in os.environ:
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    tool(ROOT / "scripts/install-c", folder, cli.parent)
    yield folder
    shutil.rmtree(folder)


def compile_c(prefix, source, *query):
    settings = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = tool("pkg-config", *query, "demitasse", env=settings).split()
    if "--static" in query:
        flags[flags.index("-ldemitasse")] = "-l:libdemitasse.a"
    program = prefix / source.stem
    tool("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", program)
    return program


def test_the_header_is_what_cbindgen_makes():
    made = tool("cbindgen", "crates/c/src/lib.rs", "--config", "crates/c/cbindgen.toml", cwd=ROOT)
    assert made.split() == (ROOT / "include/demitasse.h").read_text().split()


def test_the_example_is_clean_under_valgrind(prefix):
    program = compile_c(prefix, ROOT / "examples/c/classify.c", "--cflags", "--libs")
    checks = [
        "--error-exitcode=9",
        "--leak-check=full",
        "--errors-for-leak-kinds=definite,indirect",
    ]
    settings = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib")}
    assert tool("valgrind", "--fair-sched=try", *checks, program, *DIGIT, env=settings) == "7\n"


def test_the_example_links_statically(prefix):
    program = compile_c(prefix, ROOT / "examples/c/classify.c", "--cflags", "--libs", "--static")
    assert tool(program, *DIGIT) == "7\n"


def test_unloading_leaves_no_thread(prefix):
    program = compile_c(prefix, ROOT / "tests/unload.c", "--cflags")
    running, left = map(int, tool(program, prefix / "lib/libdemitasse.so", DIGIT[0]).split())
    assert (running, left) == (3, 1)


@pytest.fixture(scope="module")
def library(prefix):
    library = ctypes.CDLL(prefix / "lib/libdemitasse.so")
    library.demitasse_last_error.restype = c_char_p
    library.demitasse_load.argtypes = [c_char_p, c_size_t, c_size_t, c_void_p]
    library.demitasse_load_bytes.argtypes = [c_char_p, c_size_t, c_size_t, c_size_t, c_void_p]
    library.demitasse_run.argtypes = [c_void_p, c_void_p, c_size_t, c_void_p, c_size_t]
    return library


@pytest.fixture
def model(library):
    file = make_model([node("Neg", ["x"], ["y"])], {"x": ("f4", [None, 3])}).SerializeToString()
    model = c_void_p()
    assert library.demitasse_load_bytes(file, len(file), 0, 0, byref(model)) == OK
    yield model
    library.demitasse_free(model)


def buffers(x, y):
    given = Input(b"x", FLOAT32, x.ndim, (c_size_t * x.ndim)(*x.shape), x.ctypes.data, x.nbytes)
    return given, Output(b"y", y.ctypes.data, y.nbytes)


def test_ports_are_listed_with_their_open_sizes(library, model):
    ports, count = POINTER(Port)(), c_size_t()
    assert library.demitasse_inputs(model, byref(ports), byref(count)) == OK
    assert (count.value, ports[0].name, ports[0].dtype, ports[0].shape[: ports[0].rank]) == (
        1,
        b"x",
        FLOAT32,
        [-1, 3],
    )
    assert library.demitasse_outputs(model, byref(ports), byref(count)) == OK
    assert (count.value, ports[0].name, ports[0].dtype, ports[0].rank) == (1, b"y", 0, -1)


def test_a_short_buffer_is_left_alone_and_told_its_size(library, model):
    x, y = np.arange(1, 7, dtype="f4").reshape(2, 3), np.zeros(7, "f4")
    given, output = buffers(x, y[:5])
    assert library.demitasse_run(model, byref(given), 1, byref(output), 1) == SHORT_BUFFER
    assert (output.size, output.dtype, output.shape[: output.rank]) == (24, FLOAT32, [2, 3])
    assert not y.any()
    output.capacity = y.nbytes
    assert library.demitasse_run(model, byref(given), 1, byref(output), 1) == OK
    assert y.tolist() == [-1, -2, -3, -4, -5, -6, 0]


@pytest.mark.parametrize(
    ("side", "field", "value", "message"),
    [
        (0, "name", None, "inputs[0].name is a null pointer"),
        (0, "shape", None, "inputs[0].shape is a null pointer"),
        (0, "data", None, "inputs[0].data is a null pointer"),
        (0, "name", b"\xff", "must be UTF-8"),
        (0, "dtype", 99, "inputs[0].dtype is 99"),
        (0, "size", 8, "takes 12 bytes, but 8"),
        (0, "rank", 2**62, "more than memory can hold"),
        (1, "name", None, "outputs[0].name is a null pointer"),
        (1, "data", None, "outputs[0].data is a null pointer"),
        (1, "name", b"z", 'no output "z"'),
    ],
)
def test_a_bad_field_is_named(library, model, side, field, value, message):
    x, y = np.zeros((2, 1, 3), "f4")
    pair = buffers(x, y)
    setattr(pair[side], field, value)
    assert library.demitasse_run(model, byref(pair[0]), 1, byref(pair[1]), 1) == INVALID
    assert message in library.demitasse_last_error().decode()


def test_each_failure_has_its_status(library, model):
    other, path = c_void_p(1), bytes(DIGIT[0])
    assert library.demitasse_load(b"absent.onnx", 1, 0, byref(other)) == IO
    assert other.value is None
    assert library.demitasse_load_bytes(b"\xff\xff", 2, 1, 0, byref(other)) == BAD_MODEL
    assert library.demitasse_load(path, 1, 1000, byref(other)) == MEMORY
    for name, *arguments in [
        ("load", None, 1, 0, byref(other)),
        ("load", path, 1, 0, None),
        ("load_bytes", None, 5, 1, 0, byref(other)),
        ("inputs", None, byref(other), byref(other)),
        ("inputs", model, None, byref(other)),
        ("outputs", model, byref(other), None),
        ("run", None, None, 0, None, 0),
        ("run", model, None, 1, None, 0),
        ("run", model, None, 0, None, 1),
    ]:
        assert getattr(library, f"demitasse_{name}")(*arguments) == INVALID
        assert b"is a null pointer" in library.demitasse_last_error()
    library.demitasse_free(None)


def test_an_input_in_doubt_is_refused_until_the_options_declare_it(library, tmp_path):
    nodes = [node("Mul", ["x", "m"], ["p"]), node("ReduceSum", ["p"], ["y"], axes=[0])]
    file = make_model(nodes, {"x": ("f4", [1, 3]), "m": ("f4", ["n", 3])}, opset=11)
    (path := tmp_path / "model.onnx").write_bytes(file := file.SerializeToString())
    x, y = np.arange(6, dtype="f4").reshape(2, 3), np.zeros((2, 3), "f4")
    given, output = buffers(x, y)
    inputs = (Input * 2)(given, given)
    inputs[1].name = b"m"
    for role, expected in [(None, None), ("per_sample", x * x), ("shared", x * x.sum(0))]:
        options, models = c_void_p(), [c_void_p(), c_void_p()]
        assert library.demitasse_options_new(byref(options)) == OK
        assert library.demitasse_options_threads(options, c_size_t(1)) == OK
        if role:
            assert getattr(library, f"demitasse_options_{role}")(options, b"m") == OK
        assert library.demitasse_load_with(bytes(path), options, byref(models[0])) == OK
        size = c_size_t(len(file))
        assert library.demitasse_load_bytes_with(file, size, options, byref(models[1])) == OK
        library.demitasse_options_free(options)
        for model in models:
            y[:] = 0
            status = library.demitasse_run(model, inputs, 2, byref(output), 1)
            if role:
                assert (status, y.tolist()) == (OK, expected.tolist())
            else:
                assert status == INVALID
                assert b'declare "m" per-sample' in library.demitasse_last_error()
            library.demitasse_free(model)


def test_options_are_checked(library):
    options, model, path = c_void_p(), c_void_p(), bytes(DIGIT[0])
    assert library.demitasse_options_new(None) == INVALID
    assert library.demitasse_options_shared(None, b"x") == INVALID
    assert library.demitasse_load_with(path, None, byref(model)) == INVALID
    assert library.demitasse_options_new(byref(options)) == OK
    assert library.demitasse_options_per_sample(options, None) == INVALID
    assert library.demitasse_options_max_memory(options, c_size_t(1000)) == OK
    assert library.demitasse_load_with(path, options, byref(model)) == MEMORY
    library.demitasse_options_free(options)
    library.demitasse_options_free(None)


@pytest.fixture
def options(library):
    options = c_void_p()
    assert library.demitasse_options_new(byref(options)) == OK
    yield options
    library.demitasse_options_free(options)


def test_a_load_and_a_run_have_timeouts(library, options):
    file = make_model([node("Neg", ["x"], ["y"])], {"x": ("f4", [None, 3])}).SerializeToString()
    model, size = c_void_p(), c_size_t(len(file))
    assert library.demitasse_options_timeout(options, c_double(-1)) == INVALID
    assert library.demitasse_options_timeout(options, c_double(1e-9)) == OK
    assert library.demitasse_options_load_timeout(options, c_double(1e-9)) == OK
    assert library.demitasse_load_bytes_with(file, size, options, byref(model)) == TIMED_OUT
    assert library.demitasse_options_load_timeout(options, c_double(0)) == OK
    assert library.demitasse_load_bytes_with(file, size, options, byref(model)) == OK
    x, y = np.ones((2, 1, 3), "f4")
    given, output = buffers(x, y)
    assert library.demitasse_run(model, byref(given), 1, byref(output), 1) == TIMED_OUT
    library.demitasse_free(model)


def test_activations_reach_the_load(library, options):
    model, path = c_void_p(), bytes(DIGIT[0])
    for bits, status in (4, INVALID), (8, OK), (0, OK):
        assert library.demitasse_options_activations(options, bits) == OK
        assert library.demitasse_load_with(path, options, byref(model)) == status
        library.demitasse_free(model)


def test_the_language_example_gives_the_tokens_that_python_does(prefix, tmp_path):
    program = compile_c(prefix, ROOT / "examples/c/continue.c", "--cflags", "--libs")
    path = random_model(tmp_path / "m.gguf")
    answer = dt.LanguageModel(path).generate([1, 2, 3], max_tokens=5, temperature=0)
    list(answer)
    settings = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib")}
    printed = tool(program, path, "5", "1", "2", "3", env=settings)
    assert list(map(int, printed.split())) == answer.tokens


def test_a_session_outlasts_its_failures_and_its_model(library, options, tmp_path):
    path, model, session = random_model(tmp_path / "m.gguf"), c_void_p(), c_void_p()
    size, context, logits = c_size_t(), c_size_t(), POINTER(c_float)()
    assert library.demitasse_language_load(bytes(DIGIT[0]), None, byref(model)) == BAD_MODEL
    assert library.demitasse_session_new(model, byref(session)) == INVALID
    assert library.demitasse_options_context(options, c_size_t(20)) == OK
    assert library.demitasse_language_load(bytes(path), options, byref(model)) == OK
    assert library.demitasse_language_sizes(model, byref(size), byref(context)) == OK
    assert (size.value, context.value) == (260, 20)
    assert library.demitasse_session_new(model, byref(session)) == OK
    library.demitasse_language_free(model)

    def feed(tokens):
        array = (ctypes.c_uint32 * len(tokens))(*tokens)
        return library.demitasse_session_feed(session, array, c_size_t(len(tokens)))

    assert feed(TOKENS[:5] + TOKENS[:5]) == OK
    assert library.demitasse_session_rewind(session, c_size_t(11)) == INVALID
    assert library.demitasse_session_rewind(session, c_size_t(5)) == OK
    assert library.demitasse_session_logits(session, byref(logits), byref(size)) == INVALID
    assert [feed(TOKENS[5:9]), feed(TOKENS), feed([260]), feed([])] == [OK] + [INVALID] * 3
    assert library.demitasse_session_feed(session, None, c_size_t(1)) == INVALID
    assert library.demitasse_session_length(session, byref(size)) == OK
    assert size.value == 9
    assert library.demitasse_session_logits(session, byref(logits), byref(size)) == OK
    assert logits[: size.value] == dt.LanguageModel(path).session().feed(TOKENS[:9]).tolist()
    library.demitasse_session_free(session)
    library.demitasse_session_free(None)
