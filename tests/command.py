"""Drives the `demitasse` command in a folder of its own."""

import subprocess

import numpy as np
from onnx_models import make_model, node


class Command:
    def __init__(self, program, folder):
        self.program, self.folder = program, folder

    def __call__(self, *arguments, status=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        done = subprocess.run(
            [self.program, *arguments], cwd=self.folder, encoding="utf-8", timeout=60, **options
        )
        assert done.returncode == status, done.stderr
        return done

    def model(self, *arguments, **options):
        """Write model.onnx, from the arguments of `make_model`."""
        model = make_model(*arguments, **options)
        (self.folder / "model.onnx").write_bytes(model.SerializeToString())

    def identity(self, dtype, shape):
        """Write a model whose output shows what its input was made into."""
        self.model([node("Identity", ["x"], ["y"])], {"x": (dtype, shape)})

    def run(self, *arguments, **options):
        return self("run", "model.onnx", *arguments, **options)

    def outputs(self, *arguments, **options):
        """Run the model; return its outputs, and keep standard error in `self.notes`."""
        self.notes = self.run(*arguments, "--output", "out.npz", **options).stderr
        with np.load(self.folder / "out.npz") as outputs:
            return dict(outputs)

    def refusal(self, *arguments, **options):
        """Return the message of a run that must fail with one line and change no file."""
        before = set(self.folder.iterdir())
        output = [] if "--output" in arguments else ["--output", "refused.npz"]
        done = self.run(*arguments, *output, status=1, **options)
        assert done.stdout == ""
        assert done.stderr.startswith("error: ")
        assert done.stderr.count("\n") == 1, done.stderr
        assert set(self.folder.iterdir()) == before
        return done.stderr


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
