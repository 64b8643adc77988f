"""A matrix as a labelled picture, drawn with Pillow. It has the layout and the colours of `al.plot.heatmap`."""

import math

import numpy as np
import xarray as xr
from PIL import Image, ImageDraw, ImageFont

#: The places of the colours along the scale, and their red, green and blue.
STOPS = (0.0, 0.06, 0.15, 0.3, 0.5, 0.75, 1.0)
COLORS = (
    (245, 250, 200),
    (199, 233, 180),
    (127, 205, 187),
    (65, 182, 196),
    (29, 145, 192),
    (34, 94, 168),
    (37, 52, 148),
)
BLANK, INK = (255, 255, 255), (70, 76, 86)

#: In pixels.
SIDE, LEFT, TOP, RIGHT, BOTTOM = 420, 100, 40, 90, 56
BAR_WIDTH, GAP, FONT_SIZE = 14, 8, 13


def draw_heatmap(matrix: xr.DataArray, title: str) -> Image.Image:
    """Draw values that are not negative, with readers down. A cell without a finite value is blank.

    The scale reaches at least 1, so that the pictures of different steps compare.
    """
    values = matrix.values.astype(float)
    peak = values[np.isfinite(values)].max(initial=0)
    top_of_scale = 1.0 if peak < 1.05 else float(peak)
    side = max(SIDE, *values.shape)  # every cell gets a pixel
    image = Image.new("RGB", (LEFT + side + RIGHT, TOP + side + BOTTOM), BLANK)
    image.paste(_colored(values / top_of_scale, side, side), (LEFT, TOP))
    bar_left = LEFT + side + 2 * GAP
    image.paste(_colored(np.linspace(1, 0, side)[:, None], BAR_WIDTH, side), (bar_left, TOP))

    pen, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)

    def write(x: float, y: float, text: str, anchor: str) -> None:
        pen.text((x, y), text, INK, font, anchor)

    down, across = matrix.dims
    write(LEFT + side / 2, TOP / 2, title, "mm")
    write(LEFT - GAP, TOP / 2, str(down), "rm")
    write(LEFT + side / 2, TOP + side + BOTTOM - GAP, str(across), "md")
    for place, label in _ticks(matrix[down], most=20):
        write(LEFT - GAP, TOP + place * side, label, "rm")
    for place, label in _ticks(matrix[across], most=7):
        write(LEFT + place * side, TOP + side + GAP, label, "ma")
    for share in (0, 0.25, 0.5, 0.75, 1):
        write(bar_left + BAR_WIDTH + GAP, TOP + (1 - share) * side, f"{share * top_of_scale:.3g}", "lm")
    return image


def _colored(shares: np.ndarray, width: int, height: int) -> Image.Image:
    """Return a picture of values between 0 and 1, stretched to this size."""
    pixels = np.stack([np.interp(shares, STOPS, channel) for channel in zip(*COLORS, strict=True)], axis=-1)
    pixels[~np.isfinite(shares)] = BLANK
    return Image.fromarray(pixels.round().astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)


def _ticks(labels: xr.DataArray, most: int) -> list[tuple[float, str]]:
    """Return as many labels as fit, each with its cell's centre as a share of the axis."""
    count = len(labels)
    return [((index + 0.5) / count, str(labels.values[index])) for index in range(0, count, math.ceil(count / most))]
