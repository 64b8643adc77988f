"""The finding for massive activations: single values that dwarf the rest of the stream (arXiv:2402.17762)."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from attnres_lens.analysis.run_history import Finding, RunHistory, at_step_text

#: A value is massive if it is above `LARGE`, and about 1,000 times the median value: at least `TIMES_MEDIAN` times.
LARGE, TIMES_MEDIAN = 100, 700


def massive_activation(history: RunHistory) -> Iterator[Finding]:
    """Yield a finding for the largest massive activation of the latest record, if it has any."""
    latest = history.latest
    if "input_absmax" not in latest:
        return
    by_stat = {str(stat): latest["input_absmax"].sel(stat=stat).values for stat in latest["stat"].values}
    sizes, typical = by_stat["max"], latest["typical_input"].values

    def is_massive(values: np.ndarray) -> np.ndarray:
        return np.isfinite(values) & (values > LARGE) & (values >= TIMES_MEDIAN * typical) & (typical > 0)

    massive = is_massive(sizes)
    if not massive.any():
        return
    peak = int(np.where(massive, sizes, 0).argmax())
    channel = latest["input_absmax_channel"].values[peak]
    depth = latest["reader_depth"].values
    writer = _writer(latest, sizes, peak, channel)
    # The ratio is told where it is largest, since the rest of the stream grows with depth.
    ratio = (sizes[massive] / typical[massive]).max()

    if is_massive(by_stat["median"]).any():
        verdict = "It is on most tokens, so this channel has run away: it drowns the others at every norm."
    elif by_stat["first"][peak] > sizes[peak] / 4 and by_stat["first"][peak] > 4 * by_stat["median"][peak]:
        verdict = "It is on each document's first token. Such an attention sink is normal in a trained language model."
    else:
        verdict = "It is on a few tokens, and not mainly on the first. Trained models do that at delimiters."
    canceller = _canceller(latest, sizes, peak, channel)
    ending = "No later source cancels it." if canceller is None else f"{history.sources[canceller]} cancels it."
    if canceller is None and depth[peak] == depth[-1]:
        ending = "It is largest at the final reader."
    text = (
        f"{history.sources[writer]} writes a massive activation in channel {channel:.0f}{at_step_text(history.step)}: "
        f"it reaches {sizes[peak]:,.0f}, and up to {ratio:,.0f}× the stream's median value. {ending} {verdict}"
    )
    yield Finding("massive_activation", history.step, history.sources[writer], sizes[peak], text)


def _writer(latest: xr.Dataset, sizes: np.ndarray, peak: int, channel: float) -> int:
    """Return the source before the peak that puts most into the channel, or else the one at the steepest rise."""
    depth = latest["reader_depth"].values
    outputs = np.nan_to_num(latest["output_absmax"].sel(stat="max").values)[: depth[peak] + 1]
    in_channel = np.where(latest["output_absmax_channel"].values[: depth[peak] + 1] == channel, outputs, 0)
    if in_channel.max() >= outputs.max() / 2:
        return int(in_channel.argmax())
    return int(depth[np.diff(np.nan_to_num(sizes[: peak + 1]), prepend=0).argmax()])


def _canceller(latest: xr.Dataset, sizes: np.ndarray, peak: int, channel: float) -> int | None:
    """Return the source at the steepest fall after the peak, if most of the value goes and that source explains it."""
    depth = latest["reader_depth"].values
    outputs = latest["output_absmax"].sel(stat="max").values
    falls = np.nan_to_num(-np.diff(sizes[peak:]))
    is_gone = (sizes[peak:] < sizes[peak] / 2) | (latest["input_absmax_channel"].values[peak:] != channel)
    if not falls.size or not is_gone.any():
        return None
    before = peak + int(falls.argmax())
    # A parallel layer adds two sources between one input and the next.
    candidates = np.arange(max(depth[before], 1), depth[before + 1] + 1)
    if latest["reader_newest"].values[before] == latest["source"].values[depth[before]]:
        candidates = candidates[candidates > depth[before]]
    if not candidates.size:
        return None
    source = int(candidates[np.nan_to_num(outputs[candidates]).argmax()])
    # Under learned weights a value also falls when a reader looks away, and then nothing cancels it.
    return source if outputs[source] >= falls.max() / 2 > sizes[peak] / 16 else None
