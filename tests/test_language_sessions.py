"""Sessions and generation, from Python."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf_files import END, FIRST, TOKENS, TURN, byte_tokenizer, llama, random_model, reciter, write

import demitasse as dt

TEXT = "naïve 日🙂_END."
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model") / "m.gguf", context=1 << 18)


@pytest.fixture(scope="module")
def model(path):
    return dt.LanguageModel(path)


def test_a_prompt_of_several_chunks_gives_the_bits_of_short_feeds(model):
    tokens, session = TOKENS * 9, model.session()
    parts = [session.feed(TOKENS, all_logits=True) for _ in range(9)]
    whole = model.session().feed(np.array(tokens, "i4"), all_logits=True)
    np.testing.assert_array_equal(whole, np.concatenate(parts), strict=True)
    np.testing.assert_array_equal(model.session().feed(tokens), whole[-1], strict=True)


def test_threads_share_a_model(model):
    def read(start):
        session = model.session()
        return [session.feed([token]) for token in TOKENS[start : start + 15]]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(read, range(8))), list(map(read, range(8))))


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (TOKENS, ValueError, "the context is 64"),
        ([], ValueError, "no tokens"),
        ([5, 260], IndexError, r"tokens\[1\] is 260"),
        ([-1], IndexError, r"tokens\[0\] is -1"),
        ([2**70], IndexError, r"tokens\[0\]"),
        ([1.0], TypeError, r"tokens\[0\] is of type float"),
        ("text", TypeError, "tokens is of type str"),
        (7, TypeError, "tokens is of type int"),
    ],
)
def test_a_refused_feed_leaves_the_session_as_it_was(path, tokens, error, message):
    model = dt.LanguageModel(path, context=64)
    session = model.session()
    session.feed(TOKENS[:10])
    with pytest.raises(error, match=message):
        session.feed(tokens)
    with pytest.raises(ValueError, match="rewind to 11"):
        session.rewind(11)
    np.testing.assert_array_equal(session.feed(TOKENS[10:20]), model.session().feed(TOKENS[:20]))


def test_a_timeout_leaves_the_session_as_it_was(path, model):
    session = model.session()
    session.feed(TOKENS[:10])
    with pytest.raises(TimeoutError):
        session.feed(TOKENS * 3000, timeout=0.05)
    np.testing.assert_array_equal(session.feed(TOKENS[10:20]), model.session().feed(TOKENS[:20]))
    with pytest.raises(TimeoutError):
        dt.LanguageModel(path, timeout=0)


def test_the_memory_limit_counts_the_weights_and_the_cache(path):
    with pytest.raises(MemoryError):
        dt.LanguageModel(path, max_memory=path.stat().st_size // 2)
    session = dt.LanguageModel(path, max_memory=3 << 19).session()
    with pytest.raises(MemoryError):
        session.feed(TOKENS * 3000)
    assert len(session) == 0
    assert session.feed(TOKENS).shape == (260,)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_a_signal_stops_a_feed_and_an_answer(model, tmp_path):
    def interrupt(*_):
        with pytest.raises(RuntimeError, match="in use"):
            session.feed([0])
        raise KeyboardInterrupt

    session = model.session()
    endless = dt.LanguageModel(reciter(tmp_path / "m.gguf", list(b"ab")), context=1 << 20)
    # The timer counts CPU time, so that a busy machine cannot make it fire before the call.
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            session.feed(TOKENS * 3000)
        assert len(session) == 0
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        answer = endless.generate("x")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            "".join(answer)
        assert next(answer) in "ab"
    finally:
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """It says TEXT, with a control token in the middle, and ends."""
    tokens = list(TEXT.encode())
    path = tmp_path_factory.mktemp("model") / "m.gguf"
    return dt.LanguageModel(reciter(path, [*tokens[:2], TURN, *tokens[2:], END]))


def test_text_comes_as_whole_characters_until_the_end_token(speaker):
    answer = speaker.generate(HELLO)
    assert answer.finish is None
    assert list(answer) == list(TEXT)
    assert (answer.finish, answer.tokens[2], answer.tokens[-1]) == ("end_token", TURN, END)


@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({"stop": "END"}, "naïve 日🙂_", "stop"),
        ({"stop": ["END", "日🙂", "naive"]}, "naïve ", "stop"),
        ({"stop": "END.."}, TEXT, "end_token"),
        ({"stop": "vex", "max_tokens": 7}, "naïve", "max_tokens"),
        ({"max_tokens": 4}, "na", "max_tokens"),
        ({"max_tokens": 0}, "", "max_tokens"),
    ],
)
def test_an_answer_ends_where_it_is_told_to(speaker, options, text, finish):
    answer = speaker.generate("?", **options)
    assert ("".join(answer), answer.finish) == (text, finish)


def test_a_full_context_is_an_error_after_the_text_that_fits(tmp_path):
    model = dt.LanguageModel(reciter(tmp_path / "m.gguf", list(b"abcdefgh")), context=5)
    answer = model.generate("??", stop="de")
    assert [next(answer) for _ in range(4)] == list("abcd")
    with pytest.raises(ValueError, match="filled the context of 5"):
        next(answer)
    with pytest.raises(ValueError, match="has 6 tokens, but the context is 5"):
        model.generate("??????")


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.session().feed(tokens).argmax()))
    return tokens[len(prompt) :]


def generated(source, prompt, **options):
    answer = source.generate(prompt, **{"max_tokens": 8} | options)
    list(answer)
    return answer.tokens


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}])
def test_the_narrowest_choice_is_the_likeliest_token(model, options):
    assert generated(model, "abc", **options) == greedy(model, b"abc", 8)


def test_a_seed_repeats_a_sample(model):
    first, again, other, *free = (generated(model, "abc", seed=s) for s in (1, 1, 2, None, None))
    assert first == again != other
    assert free[0] != free[1]


def test_what_the_file_says_about_generation_is_heeded(model, tmp_path):
    advice = {"general.sampling.top_k": 1, "tokenizer.ggml.add_bos_token": True}
    advised = dt.LanguageModel(random_model(tmp_path / "a.gguf", advice))
    assert generated(advised, "abc") == greedy(model, [FIRST, *b"abc"], 8)
    [best] = greedy(model, b"abc", 1)
    banning = random_model(tmp_path / "b.gguf", {"tokenizer.ggml.suppress_tokens": [best]})
    assert best not in generated(dt.LanguageModel(banning), "abc", temperature=0)


def test_a_session_answers_as_a_new_one_would(model):
    session = model.session()
    for prompt in "abcdef", "abcdef", "abcxyz and more", "abc", [9, 8, 7]:
        answer = generated(session, prompt, seed=3)
        assert answer == generated(model, prompt, seed=3)
    assert session.tokens == [9, 8, 7, *answer[:-1]]


def test_logits_that_are_not_numbers_are_an_error(tmp_path):
    settings, tensors = llama()
    tensors["output_norm.weight"][:] = 3e38
    path = write(tmp_path / "m.gguf", "llama", settings | byte_tokenizer(), tensors)
    with pytest.raises(ValueError, match="the logit of token"):
        next(dt.LanguageModel(path).generate("abc"))


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, "the prompt is empty"),
        ([], {}, ValueError, "no messages and no tokens"),
        ([260], {}, IndexError, "is 260"),
        (HELLO[0], {}, TypeError, "prompt is of type dict"),
        (["hi"], {}, TypeError, r"messages\[0\] is of type str"),
        ("a", {"temperature": -1}, ValueError, "temperature is -1"),
        ("a", {"temperature": float("nan")}, ValueError, "temperature is NaN"),
        ("a", {"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ("a", {"top_k": -1}, ValueError, "top_k is -1"),
        ("a", {"max_tokens": 2.5}, TypeError, "max_tokens is of type float"),
        ("a", {"stop": ""}, ValueError, "stop string is empty"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)
