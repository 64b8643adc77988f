"""Applying the table of statistics, with a user's own rows checked and kept from harming the model."""

import math
import re
import weakref
from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.model_state import preserve_randomness
from attnres_lens.hooks.measure.solver import token_chunks
from attnres_lens.schema import VARIABLES, Definition, statistic_variables
from attnres_lens.statistics import SIDE_STATISTICS, STATISTICS, Statistic

#: Maps `[token, d]` to `[token]`, by name.
OwnStatistics = Mapping[str, Callable[[Tensor], Tensor]]

TRIAL_TOKENS = 6
#: A statistic is tried on vectors of these sizes, to see how it follows their size.
TRIAL_SCALES = (2.0**-20, 2.0**-10, 2.0**-3, 2.0**6, 2.0**16)


class StatisticTable:
    """The built-in statistics, followed by the user's own.

    Args:
        own: What the user gave as `statistics=`.
    """

    def __init__(self, own: OwnStatistics | None = None) -> None:
        if not isinstance(own, Mapping | None):
            raise InputError(f"statistics must map names to functions, as in {{'l1': ...}}; got {type(own).__name__}.")
        self.rows = STATISTICS | SIDE_STATISTICS
        self.definitions: dict[str, Definition] = dict(VARIABLES)
        """Every variable of a record, those of the user's statistics included."""
        self.degrees: dict[str, float | None] = {}
        """For each statistic, the k for which f(c·v) = cᵏ·f(v), or None if there is none. Set by `try_out`."""
        self._latest: tuple[weakref.ref, Callable, dict[str, Tensor]] | None = None
        for name, function in (own or {}).items():
            self._add(name, function)

    def _add(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_]{1,64}", name):
            raise InputError(f"A statistic's name must be up to 64 letters, digits and underscores; got {name!r}.")
        if not callable(function):
            raise InputError(f"The statistic {name!r} must be a function of [token, d]; got {type(function).__name__}.")
        variables = statistic_variables(name, name)
        taken = {variable.lower() for variable in self.definitions}  # some file systems ignore case
        for variable in variables:
            if variable.lower() in taken:
                raise InputError(f"The name of the statistic {name!r} is taken: a record has {variable} already.")
        self.rows[name] = Statistic(name, function)
        self.definitions |= variables

    def apply(self, name: str, vectors: Float[Tensor, "token d"]) -> Float[Tensor, " token"]:
        """Return one statistic of each vector. Any fault of a user's function becomes an `InputError` that names it."""
        function, part = self.rows[name].function, self.rows[name].part
        if part is not None:
            return self._shared(function, vectors)[part]
        if name in STATISTICS:
            return function(vectors)
        accelerators = [] if vectors.device.type in ("cpu", "meta") else [vectors.device]
        try:
            with preserve_randomness(accelerators):
                result = function(vectors.clone())  # the function may write to what it gets
        except Exception as error:
            raise InputError(f"The statistic {name!r} failed with {type(error).__name__}: {error}") from error
        if not isinstance(result, Tensor) or result.shape != vectors.shape[:1] or result.is_complex():
            got = (
                f"{result.dtype} of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            )
            raise InputError(
                f"The statistic {name!r} must give one real number per token, as lambda v: v.abs().mean(-1) does. "
                f"For {list(vectors.shape)} it gave {got}."
            )
        return result.to(vectors.dtype)

    def _shared(self, function: Callable[[Tensor], dict[str, Tensor]], vectors: Tensor) -> dict[str, Tensor]:
        """Return what a function of several rows gives. It runs once, as these rows get one tensor in turn."""
        latest = self._latest
        if latest is None or latest[0]() is not vectors or latest[1] is not function:
            # The function goes over the values several times, which is faster in parts that stay in a CPU's cache.
            chunks = token_chunks(max(1, len(vectors)), 2 * vectors.shape[-1], vectors.device)
            parts = [function(vectors[tokens]) for tokens in chunks]
            results = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            latest = self._latest = weakref.ref(vectors), function, results
        return latest[2]

    def try_out(self, like: Float[Tensor, "... d"]) -> None:
        """Once, check each statistic on made-up vectors like these, and find its degree. This waits for the device."""
        if self.degrees:
            return
        vectors = torch.randn(TRIAL_TOKENS, like.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
        vectors[:, ::7] = 0  # so that a count of zeros has something to count
        vectors = vectors.to(like.device, like.dtype)
        for name in self.rows:
            self._require_token_by_token(name, vectors)
        self.degrees = {name: self._degree(name, vectors) for name in self.rows}

    def _require_token_by_token(self, name: str, vectors: Tensor) -> None:
        together, apart = self.apply(name, vectors)[:2], self.apply(name, vectors[:2])
        if not torch.allclose(together, apart, rtol=1e-2, atol=1e-5, equal_nan=True):
            raise InputError(
                f"The statistic {name!r} gives a token another value beside other tokens, so padding and batching "
                "would change it. Reduce over the last dimension only."
            )

    def _degree(self, name: str, vectors: Tensor) -> float | None:
        plain = self.apply(name, vectors)
        degree = round(float((self.apply(name, 2 * vectors).norm() / plain.norm()).log2()), 5)
        if not math.isfinite(degree):
            return None
        for scale in TRIAL_SCALES:
            if not torch.allclose(self.apply(name, scale * vectors), scale**degree * plain, rtol=3e-3, atol=0):
                return None
        return degree
