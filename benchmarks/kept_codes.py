"""Measure all-MiniLM-L6-v2 at 8 and 4 bits, which run from their codes, against the float model.

Usage: python benchmarks/kept_codes.py

Memory is the growth of a fresh process over the imported package, after it has loaded the model and
embedded the sentences. Fidelity is the least cosine between the two models' sentence embeddings.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import demitasse as dt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "the train to the coast leaves at seven in the morning",
    "she stirred the soup and added a little more salt",
    "interest rates rose for the third time this year",
    "a small dog barked at the children in the park",
    "the court will hear the case early next month",
    "water boils at a lower temperature on a high mountain",
    "he could not remember where he had left his keys",
    "the new software update fixed several security problems",
]


def resident_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) * 1024 / 1e6


def embed(
    path: Path, keep_codes: bool, sentences: list[list[int]]
) -> tuple[NDArray[np.float32], float, float]:
    """Unit embeddings, the megabytes held, and the median seconds for a sentence."""
    dt.set_num_threads(1)
    before = resident_megabytes()
    model, embeddings, times = dt.load(path, keep_codes=keep_codes), [], []
    for sentence in sentences:
        ids = np.array([sentence], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        model.run(inputs)
        start = time.perf_counter()
        mean = model.run(inputs)["last_hidden_state"][0].mean(axis=0)
        times.append(time.perf_counter() - start)
        embeddings.append(mean / np.linalg.norm(mean))
    return np.stack(embeddings), resident_megabytes() - before, float(np.median(times))


def main() -> None:
    original = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    vocabulary = Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").splitlines()
    # A word that the vocabulary would split into pieces becomes the unknown token.
    numbers = {word: number for number, word in enumerate(vocabulary)}
    words = [["[CLS]", *sentence.split(), "[SEP]"] for sentence in SENTENCES]
    sentences = [[numbers.get(word, numbers["[UNK]"]) for word in each] for each in words]

    fresh = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        forms = [("float", original, False)]
        for bits in 8, 4:
            small = Path(folder, f"{bits}.onnx")
            dt.compress(original, small, bits=bits)
            forms += [(f"{bits} bits", small, False), ("keep_codes", small, True)]
        results = [fresh.apply(embed, (path, keep, sentences)) for _, path, keep in forms]
    for (name, _, _), (embeddings, megabytes, seconds) in zip(forms, results, strict=True):
        cosine, share = (embeddings * results[0][0]).sum(axis=1).min(), megabytes / results[0][1]
        print(f"{name:14}{megabytes:6.1f} MB ({share:4.0%}){seconds * 1e3:7.1f} ms  {cosine:.4f}")


if __name__ == "__main__":
    main()
