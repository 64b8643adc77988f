"""Images and sound as inputs, through the model's own processor."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from attnres_lens.errors import InputError

SOUND_INPUTS = ("input_features", "input_values")


def is_media(model: nn.Module, inputs: Any) -> bool:
    """Return whether the input is images or waveforms, which must be processed first."""
    items = _as_list(inputs)
    return bool(items) and (all(map(_is_image, items)) or all(_is_waveform(model, item) for item in items))


def processed(model: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """Return the model's keyword arguments for images or waveforms."""
    items = _as_list(inputs)
    if _is_image(items[0]):
        processor = _processor(model, "image_processor", "AutoImageProcessor", "an image")
        return dict(processor(images=[image.convert("RGB") for image in items], return_tensors="pt"))
    extractor = _processor(model, "feature_extractor", "AutoFeatureExtractor", "a waveform")
    waveforms = [_waveform(item, extractor.sampling_rate) for item in items]
    longest, limit = max(map(len, waveforms)), getattr(extractor, "n_samples", None)
    if limit is not None and longest > limit:
        seconds, allowed = longest / extractor.sampling_rate, limit / extractor.sampling_rate
        raise InputError(f"The sound lasts {seconds:.1f} s, but the model hears {allowed:g} s at a time. Split it.")
    padding = {"padding": True, "return_attention_mask": True} if limit is None and len(waveforms) > 1 else {}
    return dict(extractor(waveforms, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding))


def _as_list(inputs: Any) -> list[Any]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def _is_image(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(item, pillow.Image)


def _is_waveform(model: nn.Module, item: Any) -> bool:
    if getattr(model, "main_input_name", None) not in SOUND_INPUTS:
        return False
    if isinstance(item, Mapping):
        return "array" in item and "sampling_rate" in item
    return isinstance(item, np.ndarray | Tensor) and item.ndim == 1


def _waveform(item: Any, sampling_rate: int) -> np.ndarray:
    """Return the samples at the model's rate. A bare array is taken to be at that rate already."""
    samples, rate = (item["array"], int(item["sampling_rate"])) if isinstance(item, Mapping) else (item, sampling_rate)
    samples = samples.detach().cpu().numpy() if isinstance(samples, Tensor) else np.asarray(samples)
    if samples.ndim != 1 or not samples.size or samples.dtype.kind != "f":
        raise InputError(
            f"A waveform must be one channel of floating-point samples from -1 to 1; got {samples.dtype} of shape "
            f"{list(samples.shape)}. Average the channels, and divide 16-bit samples by 32768."
        )
    from scipy.signal import resample_poly  # slow to import, and rarely needed

    common = math.gcd(rate, sampling_rate)
    return resample_poly(samples, sampling_rate // common, rate // common).astype(np.float32)


def _processor(model: nn.Module, part: str, loader: str, what: str) -> Any:
    """Return `model.processor`, or else the one that is published with a Hugging Face model."""
    processor = getattr(model, "processor", None)
    if processor is not None:
        return getattr(processor, part, processor)
    advice = f"The input is {what}, but the model has no processor. Set model.processor, or give the processed tensors."
    name = getattr(model, "name_or_path", None)
    if not name:
        raise InputError(advice)
    import transformers

    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(advice) from error
