"""The command, on GGUF language models."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from gguf_files import END, FIRST, byte_tokenizer, perplexity, random_model, reciter

import demitasse as dt

TEXT = "The quick brown fox,\nnaïve as ever, jumps over the lazy dog.\n" * 3
SAMPLING = ["--seed", "5", "--max-tokens", "12", "--temperature", "1.5", "--top-k", "9"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals, or needs a terminal")


def answer(model, prompt):
    return "".join(model.generate(prompt, seed=5, max_tokens=12, temperature=1.5, top_k=9))


def lines(*answers):
    """As the command prints them, and `subprocess` reads them."""
    text = "".join(text.removesuffix("\n") + "\n" for text in answers)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.fixture
def model(tmp_path):
    return dt.LanguageModel(random_model(tmp_path / "m.gguf"))


def test_a_prompt_goes_through_the_template_unless_it_is_raw(command, model):
    messages = [{"role": "system", "content": "-be brief"}, {"role": "user", "content": "hi"}]
    done = command("generate", "m.gguf", "hi", "--system", "-be brief", *SAMPLING)
    assert (done.stdout, done.stderr) == (lines(answer(model, messages)), "")
    raw = lines(answer(model, "hi"))
    assert command("generate", "m.gguf", "hi", "--raw", *SAMPLING).stdout == raw
    assert command("generate", "m.gguf", "--raw", *SAMPLING, input="hi").stdout == raw


def test_a_chat_remembers_its_turns(command, model):
    messages = []
    for question in "one", "two", "three":
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer(model, messages)})
    done = command("generate", "m.gguf", *SAMPLING, input="\ufeffone\r\n\ntwo\nthree")
    assert done.stdout == lines(*(message["content"] for message in messages[1::2]))


def test_without_a_template_a_prompt_is_continued(command, tmp_path):
    reciter(tmp_path / "m.gguf", [*b"abcd", END], byte_tokenizer(None))
    done = command("generate", "m.gguf", "a", "--stop", "d")
    assert done.stdout == "bc\n"
    assert "no chat template" in done.stderr
    assert "no chat template" in command("generate", "m.gguf", input="hi", status=1).stderr


def test_a_full_context_fails_after_the_text_that_fits(command, tmp_path):
    reciter(tmp_path / "m.gguf", list(b"abcdefgh"))
    done = command("generate", "m.gguf", "?", "--raw", "--context", "3", status=1)
    assert done.stdout == "abc\n"
    assert done.stderr == "error: the answer has filled the context of 3 tokens\n"


@pytest.fixture
def endless(cli, tmp_path):
    """A chat whose first answer never ends."""
    path = reciter(tmp_path / "m.gguf", list(b"ab"))
    arguments = [cli, "generate", path, "--context", "1000000", "--timeout", "60"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, bufsize=0, **pipes) as process:
        process.stdin.write(b"hi\n")
        assert process.stdout.read(1) == b"a"
        yield process
        process.kill()


@posix
def test_ctrl_c_stops_an_answer_and_then_the_chat(endless):
    endless.send_signal(signal.SIGINT)
    assert endless.stdout.readline().endswith(b"\n")
    endless.stdin.write(b"again\n")
    assert endless.stdout.read(1) == b"a"
    endless.send_signal(signal.SIGINT)
    assert endless.stdout.readline().endswith(b"\n")
    while endless.poll() is None:
        endless.send_signal(signal.SIGINT)
    assert (endless.returncode, endless.stderr.read()) == (-signal.SIGINT, b"")


def test_a_closed_pipe_ends_the_command_quietly(endless):
    endless.stdout.close()
    assert (endless.wait(), endless.stderr.read()) == (0, b"")


@posix
def test_a_terminal_gets_no_codes_from_the_model(command, tmp_path):
    reciter(tmp_path / "m.gguf", [*b"a\x1b[2J\tb", END])
    assert command("generate", "m.gguf", "?").stdout == "a\x1b[2J\tb\n"
    ours, theirs = os.openpty()
    command("generate", "m.gguf", "?", stdout=theirs)
    assert os.read(ours, 100).startswith(b"a\\u{1b}[2J\tb")
    os.close(ours)
    os.close(theirs)


def evaluate(command, *flags):
    return json.loads(command("eval", "m.gguf", "--input", "text.txt", "--json", *flags).stdout)


@pytest.mark.parametrize("has_first", [False, True])
@pytest.mark.parametrize("window", [512, 80])
def test_perplexity_predicts_each_token_once(command, tmp_path, has_first, window):
    path = random_model(tmp_path / "m.gguf", byte_tokenizer(add_bos_token=has_first))
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    model, tokens = dt.LanguageModel(path), [FIRST] * has_first + list(TEXT.encode())
    windows = [tokens[:-1][at : at + window] for at in range(0, len(tokens) - 1, window)]
    windows = [[FIRST, *each[1:]] if has_first else each for each in windows]
    logits = np.concatenate([model.session().feed(each, all_logits=True) for each in windows])
    result = evaluate(command, *["--context", "80"] * (window == 80))
    assert (result["tokens"], result["context"]) == (len(tokens) - 1, window)
    assert result["perplexity"] == pytest.approx(perplexity(logits, tokens[1:]), rel=1e-5)


def test_a_text_is_read_however_it_was_saved(command, model, tmp_path):
    results = []
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        (tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
        results.append(evaluate(command))
    assert results[0] == results[1] == results[2]
    for data, message in (TEXT.encode("latin-1"), "UTF-8"), (b"a", "too short"):
        (tmp_path / "text.txt").write_bytes(data)
        assert message in command("eval", "m.gguf", "--input", "text.txt", status=1).stderr


def test_two_models_are_compared_token_by_token(command, model, tmp_path):
    other = dt.LanguageModel(random_model(tmp_path / "other.gguf", seed=1))
    (tmp_path / "text.txt").write_bytes(tokens := TEXT.encode())
    logits = (m.session().feed(list(tokens[:-1]), all_logits=True) for m in (model, other))
    ours, theirs = (z - np.logaddexp.reduce(z.astype(float), 1, keepdims=True) for z in logits)
    result = evaluate(command, "--against", "other.gguf")["against"]
    assert result["perplexity"] == pytest.approx(perplexity(theirs, list(tokens[1:])), rel=1e-5)
    divergence = np.mean(np.sum(np.exp(theirs) * (theirs - ours), 1))
    assert result["kl_divergence"] == pytest.approx(divergence, rel=1e-4)
    assert result["same_top_token"] == np.mean(ours.argmax(1) == theirs.argmax(1))

    random_model(tmp_path / "other.gguf", byte_tokenizer(add_bos_token=True))
    done = command("eval", "m.gguf", "--input", "text.txt", "--against", "other.gguf")
    assert "different tokens" in done.stderr
    assert "other.gguf" in done.stdout
    assert "KL" not in done.stdout


def test_inspect_and_bench_know_a_file_by_its_contents(command, tmp_path):
    random_model(tmp_path / "blob", {"general.name": "tiny\x1b"})
    report = json.loads(command("inspect", "blob", "--json").stdout)
    assert (report["architecture"], report["layers"], report["chat_template"]) == ("llama", 2, True)
    assert report["types"] == [{"type": "F32", "tensors": 21, "weights": 82752, "bytes": 331008}]
    assert "tiny\\u{1b}" in command("inspect", "blob").stdout
    report = json.loads(command("bench", "blob", "--json", "--prompt-tokens", "20").stdout)
    assert report["prompt_tokens"] == 20
    assert min(report["prompt_tokens_per_second"], report["generated_tokens_per_second"]) > 0
    assert "tokens a second" in command("bench", "blob", "--runs", "1").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run m.gguf", 1, "demitasse generate"),
        ("verify m.gguf", 1, "demitasse generate"),
        ("compress m.gguf --output out.onnx", 1, "demitasse generate"),
        ("generate model.onnx hi", 1, "GGUF"),
        ("generate absent.gguf hi", 1, "cannot read"),
        ("generate m.gguf hi --max-memory 10K", 1, "memory limit"),
        ("generate m.gguf hello --context 8", 1, "the context is 8"),
        ("generate m.gguf hi --temperature -1", 2, "must not be negative"),
        ("generate m.gguf hi --top-p 2", 2, "from 0 to 1"),
        ("generate m.gguf hi --raw --system x", 2, "cannot be used with"),
        ("eval m.gguf --input a --labels b", 1, "--labels does not apply"),
        ("eval m.gguf --input a b", 1, "one text"),
        ("eval model.onnx --input a --context 8", 1, "only for a GGUF"),
        ("bench m.gguf --mean 0", 1, "--mean does not apply"),
        ("bench m.gguf --prompt-tokens 512", 1, "no room"),
    ],
)
def test_a_refusal_says_why(command, model, arguments, status, message):
    command.identity("f4", [1])
    done = command(*arguments.split(), status=status)
    assert done.stdout == ""
    assert message in done.stderr
