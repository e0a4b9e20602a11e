"""Check demitasse against ONNX Runtime on two pretrained float networks.

Usage: python benchmarks/pretrained.py MODELDIR

A network that MODELDIR lacks is fetched from Hugging Face: a sentence encoder, as it is published,
and ResNet-18, which is exported from timm. Exits with 1 unless every output is within 1e-4.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import demitasse as dt

TOLERANCE, SEED = 1e-4, 0
VOCABULARY = 30522

Feeds = dict[str, np.ndarray]


def fetch_encoder(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def export_resnet(path: Path) -> None:
    import timm
    import torch

    torch.onnx.export(
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["x"],
        dynamic_shapes=[{0: "batch"}],
        external_data=False,
        verbose=False,
    )


def sentences(random: np.random.Generator) -> Iterator[Feeds]:
    """Batches of random tokens, in which every sentence but the first is padded."""
    for batch, length in [(1, 1), (1, 9), (3, 40), (2, 256)]:
        lengths = np.append(length, random.integers(1, length + 1, batch - 1))
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        yield {
            "input_ids": random.integers(0, VOCABULARY, mask.shape) * mask,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }


def images(random: np.random.Generator) -> Iterator[Feeds]:
    for batch in [1, 3]:
        yield {"x": random.standard_normal((batch, 3, 224, 224), np.float32)}


NETWORKS: dict[
    str, tuple[Callable[[Path], None], Callable[[np.random.Generator], Iterator[Feeds]]]
] = {
    "all-MiniLM-L6-v2": (fetch_encoder, sentences),
    "resnet18.a1_in1k": (export_resnet, images),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    folder = parser.parse_args().models
    folder.mkdir(parents=True, exist_ok=True)

    print(f"{'network':20}{'output':20}{'largest value':>15}{'largest error':>15}")
    verdicts = []
    for name, (fetch, batches) in NETWORKS.items():
        path = folder / f"{name}.onnx"
        if not path.exists():
            fetch(path)
        model, session = dt.load(path), onnxruntime.InferenceSession(path)
        for feeds in batches(np.random.default_rng(SEED)):
            results = model.run(feeds)
            for output, theirs in zip(session.get_outputs(), session.run(None, feeds), strict=True):
                ours = results[output.name]
                error = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
                verdicts.append(error <= TOLERANCE)
                print(
                    f"{name:20}{ours.shape!s:20}{np.abs(theirs).max():15.1f}{error:15.1e}"
                    f"  {'ok' if verdicts[-1] else 'FAILED'}",
                    flush=True,
                )
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
