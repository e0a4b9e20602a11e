"""Answer a question with a 4-bit SmolLM2, one token at a time.

Usage: python examples/generate/generate.py MODEL.onnx TOKENIZER.json "What is a demitasse?"
"""

import argparse
from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import demitasse as dt

HEADS, WIDTH = 3, 64  # of SmolLM2-135M's cache
END = "<|im_end|>"


def generate(model: dt.Model, tokens: list[int]) -> Iterator[int]:
    """Yield the likeliest next token, again and again."""
    empty = np.zeros((1, HEADS, 0, WIDTH), np.float32)
    cache = {port.name: empty for port in model.inputs if port.name.startswith("past")}
    length = len(tokens)
    while True:
        mask = np.ones((1, length), np.int64)
        outputs = model.run({"input_ids": np.array([tokens]), "attention_mask": mask, **cache})
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        tokens, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "model", "tokenizer", "question":
        parser.add_argument(name)
    args = parser.parse_args()
    tokenizer, stream = Tokenizer.from_file(args.tokenizer), DecodeStream(skip_special_tokens=True)
    prompt = f"<|im_start|>user\n{args.question}{END}\n<|im_start|>assistant\n"
    tokens = generate(dt.load(args.model), tokenizer.encode(prompt).ids)
    for token in takewhile(lambda token: token != tokenizer.token_to_id(END), islice(tokens, 200)):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
