"""Continue a text with an ONNX decoder, feeding its cache back at each token.

Usage: python examples/generate/generate.py MODEL.onnx TOKENIZER.json TEXT
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import demitasse as dt

HEADS, WIDTH = 3, 64  # of SmolLM2-135M's cache

if len(sys.argv) != 4:
    sys.exit(__doc__)
model, tokenizer = dt.load(sys.argv[1]), Tokenizer.from_file(sys.argv[2])
empty = np.zeros((1, HEADS, 0, WIDTH), np.float32)
cache = {port.name: empty for port in model.inputs if port.name.startswith("past")}
tokens = new = tokenizer.encode(sys.argv[3]).ids
for _ in range(40):
    mask = np.ones((1, len(tokens)), np.int64)
    outputs = model.run({"input_ids": np.array([new]), "attention_mask": mask, **cache})
    cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
    new = [int(outputs["logits"][0, -1].argmax())]
    tokens = tokens + new
print(tokenizer.decode(tokens))
