"""Shortened names keep what differs between runs."""

import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from attnres_lens.plot import theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.names import cut_names, short_names

LONG = "ablation_of_the_block_size"


@pytest.mark.parametrize(
    "labels",
    [
        {"block-seed0": "block-seed0", "block-seed1": "block-seed1"},
        {f"{LONG}_lr_3e-4_v2": "…lr_3e-4…", f"{LONG}_lr_0.001_v2": "…lr_0.001…", "gpt2": "gpt2"},
        {f"{LONG}/layers-8-heads-4": "…layers-8-heads-4", f"{LONG}/layers-4-heads-8": "…layers-4-heads-8"},
        {LONG: LONG, f"{LONG}-again": "…again"},
        {f"{LONG}-one-two": f"{LONG}-one-two", f"{LONG}-two-one": f"{LONG}-two-one"},
    ],
)
def test_only_what_a_family_of_long_names_shares_is_left_out(labels):
    assert short_names(tuple(labels)) == labels


@given(st.lists(st.text("ab1-_/…", max_size=14), unique=True), st.integers(3, 12))
def test_no_two_names_get_one_label(names, room):
    assert len(set(cut_names(tuple(names), room).values())) == len(names)


def test_the_panels_of_a_grid_are_titled_by_what_differs():
    grid = PanelGrid([2], 100)
    for panel, size in enumerate((2, 4)):
        grid.frame(panel, theme.panel_title(f"{LONG}-n{size}-{LONG}", xr.Dataset(), room=22), {}, {})
    titles = [annotation.text.split(" <br>")[0] for annotation in grid.figure().layout.annotations]
    assert titles == ["<b>…n2…</b>", "<b>…n4…</b>"]
