"""Paths, bytes, Pillow images and arrays to uint8 pixels of a model's size, as transformers' Pillow processor does."""

from __future__ import annotations

import io
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import KeyTable, warn_of_custom_code
from warpnet.core.dtypes import Array
from warpnet.errors import InputError, InputTypeError, MissingFileError, UnsupportedError, WarpNetError
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import optional_config

# preprocessor_config.json, or `image_processor` in processor_config.json
IMAGE_KEYS = KeyTable(
    applied=(
        *("image_processor_type", "feature_extractor_type", "auto_map", "do_resize", "size", "default_to_square"),
        *("resample", "do_center_crop", "crop_size", "do_rescale", "rescale_factor", "do_normalize", "image_mean"),
        *("image_std", "crop_pct"),
    ),
    harmless=(
        *("processor_class", "do_convert_rgb", "data_format", "input_data_format", "device", "return_tensors"),
        *("disable_grouping", "image_seq_length", "do_pad"),  # images of one size need no padding
    ),
    refused={
        "pad_size": "images are resized and cropped, but not padded",
        "use_square_size": "give size a height and a width",
    },
)
_BILINEAR, _BICUBIC = 2, 3
_CLIP = {
    **{"resample": _BICUBIC, "size": 224, "default_to_square": False, "do_center_crop": True, "crop_size": 224},
    **{"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
}
_WARPED_EDGE = 384  # from this size on, ConvNext's processor stretches an image instead of cropping it
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": _BILINEAR},
    "DeiT": {"resample": _BICUBIC, "size": 256, "do_center_crop": True},
    "ConvNext": {"resample": _BICUBIC, "size": _WARPED_EDGE, "default_to_square": False},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": {"resample": _BICUBIC, "default_to_square": False},
}
_USUAL_CLASSES = {"resnet": "ConvNext", "dinov2": "Bit", "clip": "CLIP", "siglip": "Siglip"}
_USUAL_SIZE = (224, 224)
_CHANNELS = (1, 3, 4)
_ENCODED = (bytes, bytearray, memoryview)

Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Processor:
    """Resizing and cropping happen here. `pixel * scale + offset` is left to the device."""

    shape: tuple[int, int, int]
    """The model's height, width and channels."""
    resize: Size | int | None
    """The size to resize to, or the length of its shorter edge."""
    resample: int
    crops: bool
    scale: Array
    offset: Array

    @classmethod
    def read(cls, checkpoint: Checkpoint, size: Size | None, channels: int) -> Processor:
        """The checkpoint's processor for a model of this size, or for one that takes any."""
        config = optional_config(checkpoint, "processor_config.json").section("image_processor")
        if not config.values:
            config = optional_config(checkpoint, "preprocessor_config.json")
        model_type = checkpoint.config.text("model_type")
        if not config.values and model_type in ("resnet", "dinov2"):  # whose processors' defaults are another model's
            raise MissingFileError(
                f"{config.source} is missing, and says how to resize and normalise images; "
                "copy it from the model that this one was trained from"
            )
        key = "image_processor_type" if "image_processor_type" in config else "feature_extractor_type"
        family = re.sub(
            r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$",
            "",
            config.text(key, _USUAL_CLASSES.get(model_type, "ViT")),
        )
        if family not in _CLASS_DEFAULTS:
            raise config.unsupported(key, f"it prepares images as the processors of {', '.join(_CLASS_DEFAULTS)} do")
        IMAGE_KEYS.check(config)
        warn_of_custom_code(config)
        stated = {name: value for name, value in config.values.items() if value is not None}
        config = Config(_CLASS_DEFAULTS[family] | stated, config.source)
        if channels not in (1, 3):
            raise checkpoint.config.unsupported("num_channels", "images must be grey or RGB")
        resize, crop = _geometry(config, family, size or _USUAL_SIZE)
        final = crop or resize or size
        if not isinstance(final, tuple) or final != (size or final):
            wanted = f"the model's height and width, {size}" if size else "a height and a width that all images get"
            raise config.invalid("crop_size" if config.flag("do_center_crop", False) else "size", wanted)
        factor = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0
        mean, std = np.zeros(channels), np.ones(channels)
        if config.flag("do_normalize", True):
            mean, std = _per_channel(config, "image_mean", channels), _per_channel(config, "image_std", channels)
        if not std.all():
            raise config.invalid("image_std", "other than zero")
        resample = config.integer("resample", minimum=0, maximum=5)
        scale, offset = (factor / std).astype(np.float32), (-mean / std).astype(np.float32)
        return cls((*final, channels), resize, resample, crop is not None, scale, offset)

    def is_ready(self, image: Any, leading_axes: int = 0) -> bool:
        """Whether `image` is an array that `prepare` would leave as it is."""
        return (
            isinstance(image, np.ndarray)
            and image.dtype == np.uint8
            and image.shape[leading_axes:] == self.shape
            and self._resized(self.shape[:2]) == self.shape[:2]
        )

    def prepare(self, index: int, source: Any) -> Array:
        """The pixels of input `index`."""
        if self.is_ready(source):
            return np.asarray(source)
        pillow = _pillow()
        try:
            image = _upright(pillow, index, source)
            if image.mode.startswith("I;16"):  # which `convert` would clip at 255
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                image = pillow.fromarray(_as_bytes(index, np.asarray(image)))
            if image.mode == "P":
                image = image.convert("RGBA")  # straight to RGB, Pillow warns of a palette's transparency
            image = image.convert("RGB" if self.shape[2] == 3 else "L")
            height, width = self._resized((image.height, image.width))
            image = image.resize((width, height), self.resample)
        except WarpNetError:
            raise
        except FileNotFoundError:
            raise blame(MissingFileError, index, f"names {str(source)!r:.200}, which is not a file") from None
        except (OSError, ValueError, SyntaxError, ZeroDivisionError, pillow.DecompressionBombError) as error:
            name = f"({source}) " if isinstance(source, str | os.PathLike) else ""
            raise blame(
                InputError, index, f"{name:.200}is not an image that Pillow can read: {error!s:.200}"
            ) from error
        if self.crops:
            top, left = (height - self.shape[0]) // 2, (width - self.shape[1]) // 2
            image = image.crop((left, top, left + self.shape[1], top + self.shape[0]))
        if (image.height, image.width) != self.shape[:2]:
            reason = f"has height and width {height, width}, and this model does not resize; make it {self.shape[:2]}"
            raise blame(InputError, index, reason)
        return np.asarray(image).reshape(self.shape)

    def _resized(self, size: Size) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or size
        longer = int(self.resize * max(size) / min(size))
        return (self.resize, longer) if size[0] <= size[1] else (longer, self.resize)


def is_one_image(source: Any) -> bool:
    """Whether `source` is a path, an encoded image, an open binary file or a Pillow image."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(source, (str, os.PathLike, io.IOBase, *_ENCODED)) or (
        pillow is not None and isinstance(source, pillow.Image)
    )


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("decoding and resizing images needs Pillow; run: pip install pillow") from None
    return Image


def _upright(pillow: Any, index: int, source: Any) -> Any:
    from PIL.ImageOps import exif_transpose

    if isinstance(source, pillow.Image):
        return exif_transpose(source)
    if is_one_image(source):
        with pillow.open(io.BytesIO(source) if isinstance(source, _ENCODED) else source) as image:
            return exif_transpose(image)
    if not hasattr(source, "__array__"):
        reason = f"is {source!r:.60}, not an image; pass a path, bytes, a Pillow image or an array"
        raise blame(InputTypeError, index, reason)
    try:
        array = np.asarray(source)
    except (TypeError, RuntimeError) as error:
        raise blame(InputTypeError, index, f"cannot be read as an array on the host: {error!s:.200}") from error
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise blame(InputError, index, f"has shape {array.shape}; an image is [height, width] with 1, 3 or 4 channels")
    array = _as_bytes(index, array)
    return pillow.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _as_bytes(index: int, array: Array) -> Array:
    """Pixels as uint8. Floats that stay within 0 to 1 are on that scale."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise blame(InputTypeError, index, f"has dtype {array.dtype}; pixels are integers or floats")
    low, high = float(array.min()), float(array.max())
    if not 0 <= low <= high <= 255:
        reason = f"has values from {low:.4g} to {high:.4g}; pixels run from 0 to 255, or from 0 to 1 as floats"
        raise blame(InputError, index, f"{reason}, and only `forward` takes normalised ones")
    factor = 255 if array.dtype.kind in "bf" and high <= 1 else 1
    rounded: Array = np.rint(array.astype(np.float32) * factor).astype(np.uint8)
    return rounded


def _geometry(config: Config, family: str, default: Size) -> tuple[Size | int | None, Size | int | None]:
    """What an image is resized to, and then cropped to."""
    resize = _size(config, "size", default) if config.flag("do_resize", True) else None
    crop = _size(config, "crop_size", default) if config.flag("do_center_crop", False) else None
    if family != "ConvNext" or resize is None:
        return resize, crop
    if not isinstance(resize, int):
        raise config.invalid("size", "a shortest_edge, which this processor needs")
    if crop:
        raise config.unsupported("do_center_crop", "this processor crops by crop_pct")
    if resize >= _WARPED_EDGE:
        return (resize, resize), None
    return int(resize / config.number("crop_pct", 224 / 256, minimum=0.01)), (resize, resize)


def _size(config: Config, key: str, default: Size) -> Size | int:
    value = config.values.get(key)
    if value is None:
        return default
    if isinstance(value, list):
        value = dict(zip(("height", "width"), value, strict=False))
    if not isinstance(value, dict):
        square = key == "crop_size" or config.flag("default_to_square", True)
        return (config.integer(key), config.integer(key)) if square else config.integer(key)
    sizes = Config(value, config.source, f"{key}.")
    if "longest_edge" in sizes:
        raise sizes.unsupported("longest_edge", "give a height and a width, or a shortest_edge")
    if "shortest_edge" in sizes:
        return sizes.integer("shortest_edge")
    return sizes.integer("height"), sizes.integer("width")


def _per_channel(config: Config, key: str, channels: int) -> Array:
    value = config.values[key] if key in config else 0.5
    values = value if isinstance(value, list) else [value] * channels
    if len(values) != channels or not all(type(item) in (int, float) and abs(item) < 1e30 for item in values):
        raise config.invalid(key, f"a number, or {channels} of them")
    return np.array(values, np.float64)
