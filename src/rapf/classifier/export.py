"""A model as one ONNX file, written only if it gives the model's own answers. It needs the `onnx` extra."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import copy
from dataclasses import asdict, dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, fx, nn
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.experimental.proxy_tensor import make_fx

from rapf.cache.embeddings import Floats
from rapf.classifier.encoders import EncoderLoader
from rapf.classifier.familiarity import Familiarity
from rapf.classifier.layers import made_up_rows
from rapf.classifier.learners import as_given, log_confidences, restored_trainer
from rapf.classifier.model import Model, ModelHeader, check_writable
from rapf.classifier.options import ClassifierOptions
from rapf.errors import RapfError, missing_extra, reason
from rapf.extract.encoders import ImageEncoder
from rapf.extract.layers import encode_with_layers
from rapf.files import publish
from rapf.incremental.trainer import Trainer

try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)
    from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info
except ImportError as error:
    raise missing_extra("rapf export", "onnx") from error

Head = Callable[..., tuple[Tensor, ...]]  # from one row's features, and any layers, to each output
Inputs = dict[str, Floats]  # a batch, by the graph's names

_OPSET = 18
_MOST_BYTES = 2**31  # of one ONNX file
_TRIAL_SIZES = (301, 200), (97, 131), (640, 640)  # of the images that the file is checked on
_TRIAL_ROWS = 64
_TOLERANCE = 0.02  # a fraction of each confidence, so that small ones count too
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
    if header.layer_names:
        metadata["layers"] = header.layer_names
    head = _Head(trainer, Familiarity.of(model, trainer.learner))
    graph = _from_features(head, header)
    if header.encoder is not None:
        encoder = EncoderLoader(options.encoder).checked(header).image
        graph, preprocessing = _from_images(graph, encoder, head, header.layer_names)
        metadata |= {"encoder": encoder.name, "preprocessing": asdict(preprocessing)}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    with publish(path) as temporary:
        temporary.write_bytes(graph.SerializeToString())


@dataclass(frozen=True)
class _Head:
    """All that follows the encoder."""

    trainer: Trainer
    familiarity: Familiarity | None

    def answers(self, features: Floats, layers: Floats | None = None) -> dict[str, Tensor]:
        """Return each output, as `predict` works it out."""
        confidences = torch.cat(list(log_confidences(self.trainer, features, layers))).exp()
        return self._outputs(torch.tensor(features), confidences)

    def of_row(self, row: Tensor, layers: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the same for one row, by steps that can be traced."""
        learner = self.trainer.learner
        x, *more = as_given(learner, row[None].clone(), None if layers is None else layers[None].clone())
        logits = learner.logit_scale * torch.as_tensor(learner.scores(x, *more)).float()
        return tuple(output[0].float() for output in self._outputs(row[None], logits.softmax(dim=1)).values())

    def _outputs(self, x: Tensor, confidences: Tensor) -> dict[str, Tensor]:
        more = {"familiarity": self.familiarity(x, confidences)} if self.familiarity else {}
        return {"confidences": confidences} | more


@dataclass(frozen=True)
class Preprocessing:
    """An encoder's preprocessing, in one form for every library, which Pillow and NumPy alone can follow."""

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


# Each reads its library's own description. A setting that it ignores shows when the pixels are checked.
PREPROCESSING_OF = {"open_clip": _of_open_clip, "timm": _of_timm, "transformers": _of_hugging_face}


def _from_features(head: _Head, header: ModelHeader) -> onnx.ModelProto:
    """Return the checked graph from `features`, and `layers` if the model reads any, to the answers."""
    features, layers = made_up_rows(header, _TRIAL_ROWS)
    rows = {"features": features} if layers is None else {"features": features, "layers": layers}
    outputs = list(head.answers(**rows))  # a fault in the method's own code shows here, with its traceback
    with _converting(f"the method {head.trainer.method}", _HEAD_REMEDY):
        graph = _head_graph(head.of_row, {name: torch.ones(batch.shape[1:]) for name, batch in rows.items()}, outputs)
        _check_answers(graph, rows, head, rows)
    return graph


def _from_images(
    from_features: onnx.ModelProto, encoder: ImageEncoder, head: _Head, layer_names: tuple[str, ...]
) -> tuple[onnx.ModelProto, Preprocessing]:
    """Return the checked graph from `images` to the answers, and how to prepare those images."""
    random = np.random.default_rng(0)
    patterns = (Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8)) for _ in _TRIAL_SIZES)
    images = [pattern.resize(size) for pattern, size in zip(patterns, _TRIAL_SIZES, strict=True)]
    inputs = torch.stack([encoder.transform(image) for image in images])
    with _converting(f"the encoder {encoder.name}", _ENCODER_REMEDY):
        preprocessing = PREPROCESSING_OF[encoder.library](json.loads(encoder.preprocessing))
        for image, own in zip(images, inputs.numpy(), strict=True):
            found = preprocessing(image)
            # Libraries round differently as they resize, so half a level in 255 is allowed.
            if found.shape != own.shape or np.abs(found - own).mean() * np.mean(preprocessing.std) > 0.5 / 255:
                raise ValueError("its preprocessing is more than a resize, a central crop and a normalisation")
        encode = partial(encode_with_layers, encoder, layer_names)
        names, any_batch_size = [each.name for each in from_features.graph.input], ({0: torch.export.Dim.DYNAMIC},)
        to_features = _exported(_Function(encode), {"images": inputs[:2]}, names, any_batch_size)
        to_features.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        graph = onnx.compose.merge_models(
            to_features, from_features, [(name, name) for name in names], producer_name="rapf"
        )
        rows = {name: output.numpy() for name, output in zip(names, encode(inputs), strict=True)}
        _check_answers(graph, {"images": inputs.numpy()}, head, rows)
    return graph, preprocessing


def _check_answers(graph: onnx.ModelProto, inputs: Inputs, head: _Head, rows: Inputs) -> None:
    """Run the graph as a server would, on a batch and on one input alone. `rows` are what the head is given."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # its errors come as exceptions
    session = onnxruntime.InferenceSession(graph.SerializeToString(), settings, ["CPUExecutionProvider"])
    # Familiarity is a rank among the held-out rows, and rounding may move it by one place.
    one_place = 1.01 / (head.familiarity.held_out_rows + 1) if head.familiarity else 0
    allowed = {"confidences": _NEGLIGIBLE, "familiarity": one_place}
    for name, expected in head.answers(**rows).items():
        for count in len(expected), 1:
            (found,) = session.run([name], {key: batch[:count] for key, batch in inputs.items()})
            if not np.allclose(found, expected[:count].numpy(), rtol=_TOLERANCE, atol=allowed[name]):
                raise ValueError("in ONNX it gives other answers than the model does")


# From torch's functions to ONNX graphs.


@contextmanager
def _converting(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever the converters raise into one message, and silence their logs and warnings."""
    quiet_below = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # torch's outer messages say only at which of its steps it failed
            cause = cause.__cause__
        raise RapfError(f"Could not export {what}: {reason(cause)}. {remedy}") from error
    finally:
        logging.disable(quiet_below)


def _head_graph(head: Head, row: dict[str, Tensor], outputs: list[str]) -> onnx.ModelProto:
    """Return the graph from any number of rows like this one to the head's `outputs`.

    The head is traced on one row and run on each in turn, so a method's code may use the number of rows as it likes.
    """
    one = onnx.compose.add_prefix(_exported(_recorded(head, *row.values()), row, outputs), "row/")
    each_row = make_node("Scan", list(row), outputs, body=one.graph, num_scan_inputs=len(row))
    given = [_batch_of(name, value) for name, value in zip(row, one.graph.input, strict=True)]
    results = [_batch_of(name, value) for name, value in zip(outputs, one.graph.output, strict=True)]
    graph = make_graph([each_row], "head", given, results)
    return make_model(graph, ir_version=one.ir_version, opset_imports=one.opset_import)


def _recorded(head: Head, *row: Tensor) -> nn.Module:
    """Trace the head's operations. Those that do not depend on the row become constants."""
    aten = torch.ops.aten
    lacking_in_onnx: dict[Any, Callable[..., Any]] = {
        aten.linalg_solve_triangular.default: _solve_by_inverse,
        aten._cdist_forward.default: lambda a, b, p, _: (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, dim=-1),
        aten.searchsorted.Tensor: lambda ordered, values: (ordered < values[..., None]).sum(dim=-1),
        aten.erf.default: lambda x: x.float().erf().double() if x.dtype == torch.float64 else NotImplemented,
        aten._linalg_check_errors.default: lambda *_, **__: None,
    }
    plain = (lambda x: head(x)) if len(row) == 1 else (lambda x, layers: head(x, layers))  # a trace counts arguments
    record = make_fx(plain, lacking_in_onnx, _error_on_data_dependent_ops=False)(*row)
    _check_no_branch(record.graph)
    record = make_fx(torch.func.functionalize(record), _error_on_data_dependent_ops=False)(*row)
    record.graph.eliminate_dead_code()
    folded = split_const_subgraphs(record)
    folded.run_folding()
    return folded


def _check_no_branch(graph: fx.Graph) -> None:
    """Refuse control flow that depends on the row, since a trace holds only the branch that its one row took."""
    from_row = set()
    for node in graph.nodes:
        if node.op == "placeholder" or any(source in from_row for source in node.all_input_nodes):
            from_row.add(node)
            if node.target is torch.ops.aten._local_scalar_dense.default:
                raise ValueError("it turns a value from the row into a Python number, as `if` and `.item()` do")


def _solve_by_inverse(
    matrix: Tensor, sides: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """ONNX has no solver, but the inverse of a learned matrix is a constant."""
    if unitriangular:
        matrix = matrix.diagonal_scatter(matrix.new_ones(matrix.shape[:-1]), 0, -2, -1)
    inverse: Tensor = torch.linalg.inv((matrix.triu() if upper else matrix.tril()).double()).to(matrix.dtype)
    return inverse @ sides if left else sides @ inverse


def _exported(module: nn.Module, example: dict[str, Tensor], outputs: list[str], shapes: Any = None) -> onnx.ModelProto:
    program = torch.export.export(module.eval(), tuple(example.values()), dynamic_shapes=shapes, strict=False)
    if (size := sum(array.nbytes for array in (program.state_dict | program.constants).values())) >= _MOST_BYTES:
        raise ValueError(f"it has {size / 1e9:.1f} GB of weights, and one ONNX file holds {_MOST_BYTES / 1e9:.1f} GB")
    exported = torch.onnx.export(
        program, input_names=list(example), output_names=outputs, opset_version=_OPSET, dynamo=True, verbose=False
    )
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # tracebacks, with this machine's paths
    return model


def _batch_of(name: str, one: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    kind = one.type.tensor_type
    return make_tensor_value_info(name, kind.elem_type, ["batch", *(size.dim_value for size in kind.shape.dim)])


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.function(x)
