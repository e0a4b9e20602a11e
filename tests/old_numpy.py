"""Gives the assertions of NumPy 1 the `strict` argument, so that no test checks less there."""

import functools
import inspect

import numpy as np


def with_strict(check):
    @functools.wraps(check)
    def strict_check(actual, desired, *arguments, strict=False, **options):
        if strict:
            ours, theirs = np.asanyarray(actual), np.asanyarray(desired)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), "type or shape differs"
        check(actual, desired, *arguments, **options)

    return strict_check


def add_strict_assertions():
    for name in ["assert_allclose", "assert_array_equal"]:
        check = getattr(np.testing, name)
        if "strict" not in inspect.signature(check).parameters:
            setattr(np.testing, name, with_strict(check))
