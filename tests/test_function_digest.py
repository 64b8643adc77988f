"""Two functions have one digest if they compute the same, in any process, and two if they do not."""

import os
import subprocess
import sys
import threading
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from attnres_lens.function_digest import function_digest


def scaled(values, scale):
    return scale * values


def closing_over(value):
    return lambda values: scaled(values, value)


class Scaler:
    def __init__(self, scale):
        self.scale = scale
        self.lock = threading.Lock()
        self.itself = self

    def __call__(self, values):
        return self.scale * values

    def negated(self, values):
        return -self.scale * values


def defined(source, **scope):
    exec(source, scope)
    return scope["function"]


#: Each makes a function that depends on a number.
MAKERS = {
    "partial": lambda number: partial(scaled, scale=number),
    "positional partial": lambda number: partial(scaled, number),
    "closure": closing_over,
    "default": lambda number: lambda values, scale=number: scale * values,
    "keyword default": lambda number: lambda values, *, scale=number: scale * values,
    "callable object": Scaler,
    "bound method": lambda number: Scaler(number).negated,
    "another method": lambda number: [Scaler(1).negated, Scaler(1).__call__][number - 1],
    "torch module": lambda number: torch.nn.CrossEntropyLoss(label_smoothing=number / 10),
    "library function": lambda number: closing_over([F.mse_loss, F.l1_loss][number - 1]),
    "built-in": lambda number: closing_over([torch.sin, torch.cos][number - 1]),
    "tensor's method": lambda number: torch.tensor(number).mul,
    "long tensor": lambda number: closing_over((torch.arange(9999) == 5000 + number).bfloat16()),
    "array": lambda number: closing_over(np.arange(9999) == 5000 + number),
    "set": lambda number: closing_over({"a", "b", "c", "d", str(number)}),
    "global": lambda number: defined("function = lambda values: SCALE * values", SCALE=number),
    "helper": lambda number: defined("function = lambda values: helper(values)", helper=closing_over(number)),
    "cached helper": lambda number: closing_over(cache(closing_over(number))),
    "inner code": lambda number: defined(f"function = lambda rows: [{number} * row for row in rows]"),
    "tuple constant": lambda number: defined(f"function = lambda values: values.sum((0, {number}))"),
    "class": lambda number: defined(f"class A:\n def __call__(self): return {number}\nfunction = A()", __name__="m"),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_digest_follows_the_values_that_a_function_uses(make):
    assert function_digest(make(1)) == function_digest(make(1)) != function_digest(make(2))


def test_names_places_and_unread_globals_do_not_count():
    first = defined("function = lambda values: values.step", step=1)
    second = defined("\n\ndef function(values):\n    return values.step", step=2)
    assert function_digest(first) == function_digest(second)


def digests():
    return [function_digest(make(1)) for make in MAKERS.values()]


@pytest.mark.slow
def test_another_process_finds_the_same_digests():
    code = f"import runpy; print(*runpy.run_path({str(Path(__file__))!r}, run_name={__name__!r})['digests']())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert dict(zip(MAKERS, printed.split(), strict=True)) == dict(zip(MAKERS, digests(), strict=True))
