"""The digits example, as its README runs it."""

import json
from pathlib import Path

DIGITS = Path(__file__).resolve().parent.parent / "examples/digits"
MODEL = DIGITS / "model.onnx"


def test_one_image_shows_its_digit_first(command):
    done = command("run", MODEL, "--input", DIGITS / "7.png")
    assert done.stdout.splitlines()[2].split()[0] == "7"
    assert done.stderr == ""


def test_every_image_is_classified_as_its_name_says(command):
    images = [DIGITS / f"{digit}.png" for digit in range(10)]
    rows = command("run", MODEL, *(f"--input={image}" for image in images)).stdout.splitlines()[2:]
    for image, row in zip(images, rows, strict=True):
        assert row.strip().removeprefix(str(image)).split()[0] == image.stem


def test_inspect_shows_the_binary_layers_on_the_low_bit_kernel(command):
    steps = json.loads(command("inspect", MODEL, "--json").stdout)["steps"]
    binary = [step for step in steps if step["weight_bits"] == 1]
    assert [step["activation_bits"] for step in binary] == [2] * 4
    assert all(step["kernel"].startswith("low-bit") for step in binary)
    assert command("inspect", MODEL).stdout.count("W1A2") == 4
