"""Marks for the tests whose reference or feature an old library lacks. See scripts/test-oldest."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_older(package, first):
    return Version(version(package)) < Version(first)


def needs(package, first, reason):
    return pytest.mark.skipif(
        is_older(package, first), reason=f"before {first}, {package} {reason}"
    )


TWO_BITS = needs("onnx", "1.20", "has no 2-bit types")
