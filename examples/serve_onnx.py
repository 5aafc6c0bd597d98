"""Label images with a file from `rapf export`. It needs only onnxruntime, NumPy and Pillow.

python serve_onnx.py pets.onnx photo.jpg other.png
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_rgb(file):
    """Turn the image as its EXIF says, and lay it over white if it is transparent."""
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith(("I", "F")):  # Pillow would clip it to white
        raise ValueError(f"{file} is a grey image of more than 8 bits. Save it with 8.")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def prepare(image, resize, interpolation, crop, crop_rounding, mean, std):
    """Resize, crop the centre and normalise, as the file's metadata says."""
    if isinstance(resize, int):  # of the shorter side
        resize = [resize * side // min(image.size) for side in (image.height, image.width)]
    image = image.resize(resize[::-1], Image.Resampling[interpolation.upper()])
    rounded = round if crop_rounding == "nearest" else int
    top, left = rounded((image.height - crop[0]) / 2), rounded((image.width - crop[1]) / 2)
    pixels = np.asarray(image)[top : top + crop[0], left : left + crop[1]] / 255
    return ((pixels - mean) / std).transpose(2, 0, 1).astype(np.float32)


class Server:
    def __init__(self, model_file):
        self.session = onnxruntime.InferenceSession(model_file)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.labels, self.preprocessing = json.loads(metadata["labels"]), json.loads(metadata["preprocessing"])

    def predict(self, files):
        """Return a label and its confidence for each path or open file."""
        images = np.stack([prepare(read_rgb(file), **self.preprocessing) for file in files])
        (confidences,) = self.session.run(["confidences"], {"images": images})
        return [(self.labels[row.argmax()], float(row.max())) for row in confidences]


if __name__ == "__main__":
    server = Server(sys.argv[1])
    for file in sys.argv[2:]:
        ((label, confidence),) = server.predict([file])
        print(f"{file}\t{label}\t{confidence:.4f}")
