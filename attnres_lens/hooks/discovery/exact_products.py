"""Keeping float32 matrix products in float32, where the user lets torch round them to TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

#: torch keeps a tree of settings, each named by a backend and an operation. One that is "none" follows its parent.
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_PRODUCTS = (("cuda", "matmul"), ("mkldnn", "matmul"))


@contextmanager
def exact_products() -> Iterator[None]:
    """Turn the rounding off inside the block. A setting that followed its parent before does so again afterwards."""
    if all(_get(setting) in ("none", "ieee") for setting in _PRODUCTS):
        yield
        return
    own_values, overall_precision = _current_settings()
    # This sets torch's older switch together with the newer ones. Its getters raise an error if they disagree.
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall_precision)
        for setting in _PRODUCTS:
            _set(setting, own_values[setting])


def _current_settings() -> tuple[dict[tuple[str, str], str], str]:
    """Return each setting's own value, and that of the older switch.

    torch shows a setting's own value only while its parents are "none", so they are cleared from the top down.
    """
    own_values = {}
    try:
        for setting in (*_PARENTS, *_PRODUCTS):
            own_values[setting] = _get(setting)
            _set(setting, "none")
        return own_values, torch.get_float32_matmul_precision()
    finally:
        for setting, value in own_values.items():
            _set(setting, value)


def _get(setting: tuple[str, str]) -> str:
    return torch._C._get_fp32_precision_getter(*setting)


def _set(setting: tuple[str, str], value: str) -> None:
    torch._C._set_fp32_precision_setter(*setting, value)
