"""An encoder's preprocessing, in one form for every library, which Pillow and NumPy alone can follow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from rapf.cache.embeddings import Floats


@dataclass(frozen=True)
class Preprocessing:
    resize: int | Sequence[int]  # the shorter side, or the height and the width
    interpolation: str
    crop: Sequence[int]  # the height and the width
    mean: Sequence[float]
    std: Sequence[float]
    crop_rounding: str = "nearest"  # or "down": where the crop starts if the margin is odd

    def __call__(self, image: Image.Image) -> Floats:
        """Return the [3, height, width] input of an RGB image."""
        if isinstance(self.resize, int):
            width, height = (self.resize * side // min(image.size) for side in image.size)
        else:
            height, width = self.resize
        pixels = np.asarray(image.resize((width, height), Image.Resampling[self.interpolation.upper()]))
        rounded = round if self.crop_rounding == "nearest" else int
        top, left = rounded((height - self.crop[0]) / 2), rounded((width - self.crop[1]) / 2)
        pixels = pixels[top : top + self.crop[0], left : left + self.crop[1]]
        normalised: Floats = ((pixels / 255 - self.mean) / self.std).astype(np.float32)
        return normalised.transpose(2, 0, 1)


def preprocessing_of(description: str) -> Preprocessing:
    """Read an encoder's own description. Settings that are passed over here show when the result is checked."""
    config = json.loads(description)
    if "resize_mode" in config:
        return _of_open_clip(config)
    return _of_timm(config) if "input_size" in config else _of_hugging_face(config)


def _of_open_clip(config: dict[str, Any]) -> Preprocessing:
    crop = [config["size"]] * 2 if isinstance(config["size"], int) else config["size"]
    resize = crop if config["resize_mode"] == "squash" else crop[0]
    return Preprocessing(resize, config["interpolation"], crop, config["mean"], config["std"])


def _of_timm(config: dict[str, Any]) -> Preprocessing:
    crop = config["input_size"][1:]
    sides = [int(side / config["crop_pct"]) for side in crop]
    resize = sides if config["crop_mode"] == "squash" else sides[0]
    return Preprocessing(resize, config["interpolation"], crop, config["mean"], config["std"])


def _of_hugging_face(config: dict[str, Any]) -> Preprocessing:
    size = config["size"]
    resize = size.get("shortest_edge") or [size["height"], size["width"]]
    crop = [resize] * 2 if isinstance(resize, int) else resize
    if config.get("do_center_crop"):
        crop = [config["crop_size"]["height"], config["crop_size"]["width"]]
    elif config.get("crop_pct") and isinstance(resize, int):  # ConvNeXt's, which ResNet has too, crops only below 384
        resize = int(resize / config["crop_pct"]) if resize < 384 else crop
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else ([0] * 3, [1] * 3)
    return Preprocessing(resize, Image.Resampling(config["resample"]).name.lower(), crop, mean, std, "down")
