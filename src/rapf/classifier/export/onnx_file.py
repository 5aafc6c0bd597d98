"""Writing the file, once it has given the model's own answers. It needs the `onnx` extra."""

import json
from copy import copy
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rapf.cache.embeddings import Floats
from rapf.classifier.encoders import EncoderLoader
from rapf.classifier.export.preprocessing import Preprocessing, preprocessing_of
from rapf.classifier.familiarity import Familiarity
from rapf.classifier.learners import log_confidences, restored_trainer
from rapf.classifier.model import Model, check_writable
from rapf.classifier.options import ClassifierOptions
from rapf.errors import RapfError, missing_extra
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.files import publish
from rapf.incremental.trainer import Trainer

try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)

    from rapf.classifier.export.tracing import converting, encoder_graph, head_graph, joined
except ImportError as error:
    raise missing_extra("rapf export", "onnx") from error

_TRIAL_SIZES = (301, 200), (97, 131), (640, 640)  # of the images that the file is checked on
_TRIAL_ROWS = 64
_TOLERANCE = 0.02  # a share of each confidence, so that small ones count too
_NEGLIGIBLE = 1e-12
_HEAD_REMEDY = "Write `scores` with torch's operations alone, each row by itself, with no randomness; or use predict."
_ENCODER_REMEDY = "Learn with another --model, or use predict."


def export_model(model: Model, options: ClassifierOptions, path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise RapfError(f"Cannot export to {path}. Name a file that ends in .onnx.")
    check_writable(path)
    header, options = model.header, copy(options)
    options.device, options.encoder = "cpu", options.encoder | {"device": "cpu", "precision": "float32"}
    trainer = restored_trainer(model, options)
    metadata = {"labels": [c.label for c in header.classes], "calibrated": header.calibrated, "method": header.method}
    head = _Head(trainer, Familiarity.of(model, trainer.learner))
    graph = _from_features(head, header.width)
    if header.encoder is not None:
        encoder = EncoderLoader(options.encoder).checked(header).image
        graph, preprocessing = _from_images(graph, encoder, head)
        metadata |= {"encoder": encoder.name, "preprocessing": asdict(preprocessing)}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    with publish(path) as temporary:
        temporary.write_bytes(graph.SerializeToString())


@dataclass(frozen=True)
class _Head:
    """All that follows the encoder."""

    trainer: Trainer
    familiarity: Familiarity | None

    def answers(self, rows: Floats) -> dict[str, Tensor]:
        """Return each output, as `predict` works it out."""
        return self._outputs(torch.tensor(rows), torch.cat(list(log_confidences(self.trainer, rows))).exp())

    def of_row(self, row: Tensor) -> tuple[Tensor, ...]:
        """Return the same for one row, by steps that can be traced."""
        learner = self.trainer.learner
        logits = learner.logit_scale * torch.as_tensor(learner.scores(row[None].clone())).float()
        return tuple(output[0].float() for output in self._outputs(row[None], logits.softmax(dim=1)).values())

    def _outputs(self, x: Tensor, confidences: Tensor) -> dict[str, Tensor]:
        more = {"familiarity": self.familiarity(x, confidences)} if self.familiarity else {}
        return {"confidences": confidences} | more


def _from_features(head: _Head, width: int) -> onnx.ModelProto:
    """Return the checked graph from `features` to the answers."""
    rows = np.random.default_rng(0).standard_normal((_TRIAL_ROWS, width), np.float32)
    outputs = list(head.answers(rows))  # a fault in the method's own code shows here, with its traceback
    with converting(f"the method {head.trainer.method}", _HEAD_REMEDY):
        graph = head_graph(head.of_row, torch.ones(width), outputs)
        _check_answers(graph, rows, head, rows)
    return graph


def _from_images(
    from_features: onnx.ModelProto, encoder: ImageEncoder, head: _Head
) -> tuple[onnx.ModelProto, Preprocessing]:
    """Return the checked graph from `images` to the answers, and how to prepare those images."""
    random = np.random.default_rng(0)
    patterns = (Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8)) for _ in _TRIAL_SIZES)
    images = [pattern.resize(size) for pattern, size in zip(patterns, _TRIAL_SIZES, strict=True)]
    inputs = torch.stack([encoder.transform(image) for image in images])
    with converting(f"the encoder {encoder.name}", _ENCODER_REMEDY):
        preprocessing = preprocessing_of(encoder.preprocessing)
        for image, own in zip(images, inputs.numpy(), strict=True):
            _check_pixels(preprocessing(image), own, preprocessing)
        graph = joined(encoder_graph(encoder.encode, inputs[:2]), from_features)
        _check_answers(graph, inputs.numpy(), head, encoder.encode(inputs).numpy())
    return graph, preprocessing


def _check_pixels(found: Floats, expected: Floats, preprocessing: Preprocessing) -> None:
    """Libraries round differently as they resize, so half a level in 255 is allowed."""
    if found.shape != expected.shape or np.abs(found - expected).mean() * np.mean(preprocessing.std) > 0.5 / 255:
        raise ValueError("its preprocessing is more than a resize, a central crop and a normalisation")


def _check_answers(graph: onnx.ModelProto, inputs: Floats, head: _Head, features: Floats) -> None:
    """Run the graph as a server would, on a batch and on one input alone. `features` are those of the inputs."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # its errors come as exceptions
    session = onnxruntime.InferenceSession(graph.SerializeToString(), settings, ["CPUExecutionProvider"])
    # Familiarity is a rank among the held-out rows, and rounding may move it by one place.
    one_place = 1.01 / (head.familiarity.held_out_rows + 1) if head.familiarity else 0
    allowed = {"confidences": _NEGLIGIBLE, "familiarity": one_place}
    for name, expected in head.answers(features).items():
        for count in len(inputs), 1:
            (found,) = session.run([name], {graph.graph.input[0].name: inputs[:count]})
            if not np.allclose(found, expected[:count].numpy(), rtol=_TOLERANCE, atol=allowed[name]):
                raise ValueError("in ONNX it gives other answers than the model does")
