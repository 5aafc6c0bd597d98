"""The encoder: from images and class names to features."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from rapf.cache.embeddings import Backbone, Floats, check_told_apart
from rapf.devices import check_precision, has_bfloat16, has_int8, pick_device
from rapf.errors import RapfError, is_out_of_memory, reason
from rapf.extract import quick
from rapf.extract.descriptions import Descriptions
from rapf.extract.encoders import ImageEncoder, TextEncoder, only_weights
from rapf.extract.images import Item, try_decode
from rapf.extract.layers import check_layers, encode_with_layers
from rapf.extract.options import PLAIN, EncoderOptions, ModelSpec, Wanted, is_open_clip, parse_model
from rapf.extract.prompts import make_prompts
from rapf.extract.views import views_of
from rapf.parallel import cores
from rapf.terminal import log, progress

LEAST_COSINE = 0.999  # between features in a lower precision and in float32

_PROMPTS_AT_ONCE = 256
_IF_ALIKE = (
    "Give them names in words that it knows with --class-file, check that its tokenizer is its own, "
    "or choose another --text-model."
)
_IF_DESCRIBED_ALIKE = "Give each its own descriptions, or put its name in with --template '{}: {description}'."

_cudnn_flags = Lock()  # they are the whole process's, and a worker encodes on several threads

Decoded = tuple[Tensor | None, list[str]]  # the readable images, stacked, and each image's fault or ""


@dataclass(frozen=True)
class Shard:
    """The outcome for a run of consecutive images."""

    features: Floats  # [images that could be read, width], or [those images, views, width]
    faults: list[str]  # [images]: why each could not be read, or ""
    layers: Floats | None = None  # [images that could be read, layers, inner width]; None if there are none


class Text(NamedTuple):
    mean: Floats  # [classes, text width], of unit length
    prompts: Floats  # [classes, prompts, text width]: the unit features that were averaged, padded with zeros


def load_image_encoder(spec: ModelSpec, device: torch.device, recorded: Backbone | None = None) -> ImageEncoder:
    """Load a model, with the activation and preprocessing that a classifier has `recorded`, if there is one."""
    if spec.library == "open_clip":  # each library takes seconds to import
        from rapf.extract.encoders.clip import load
    elif spec.library == "timm":
        from rapf.extract.encoders.timm_models import load
    else:
        from rapf.extract.encoders.hugging_face import load
    with only_weights(spec.weights or spec.folder):
        return load(spec, device, recorded)


def load_text_encoder(model: str, device: torch.device) -> TextEncoder:
    """Load the text tower of an open_clip model, or else a model of Hugging Face's."""
    if is_open_clip(model) and (tower := load_image_encoder(parse_model(model), device).text):
        return tower
    from rapf.extract.encoders.hugging_face import load_text

    return load_text(model, device)


class Encoder:
    """An image model and a text model on one device. Each is loaded when it is first needed."""

    def __init__(
        self,
        options: EncoderOptions,
        *,
        upright: bool = True,  # turn each image as its EXIF says
        recorded: Backbone | None = None,  # what a classifier was made with
        before_loading: Callable[[str, str], None] = lambda option, model: None,  # may refuse the model
    ) -> None:
        self.options, self.upright = options, upright
        self._recorded, self._before_loading = recorded, before_loading
        self.device = pick_device(options.device, prefer_mps=True)
        self.precision = options.precision
        if self.precision == "auto":
            half = "float16" if self.device.type == "cuda" else "bfloat16" if has_bfloat16(self.device) else None
            self.precision = half or "float32"
        check_precision(self.precision, self.device, to_train=False)
        on_cpu = self.device.type == "cpu"
        threads = torch.get_num_threads()  # large batches slow a CPU down, but each thread needs as many images
        self.batch_size = options.batch_size or (
            threads * max(-(-16 // threads), quick.IMAGES_A_THREAD) if on_cpu else 128
        )
        usual_decoders = max(1, cores() // 8) if on_cpu else min(cores(), 16)
        self._decoders = usual_decoders if options.decoders is None else options.decoders
        self._tried: set[tuple[str, ...]] = set()  # the layers with which `choose_precision` has seen images

    @cached_property
    def image(self) -> ImageEncoder:
        self._before_loading("model", self.options.model)
        return load_image_encoder(parse_model(self.options.model, self.options.weights), self.device, self._recorded)

    @cached_property
    def text(self) -> TextEncoder:
        """The text model, or else the image model's own text tower."""
        if self.options.text_model is not None:
            self._before_loading("text_model", self.options.text_model)
            return load_text_encoder(self.options.text_model, self.device)
        if self.image.text is None:
            raise RapfError(
                f"{self.image.name} encodes only images, and text features of the class names are needed too. "
                "Add --text-model sentence-transformers/all-MiniLM-L6-v2, or use a method that needs none (auto)."
            )
        return self.image.text

    @property
    def has_text(self) -> bool:
        return self.options.text_model is not None or self.image.text is not None

    def backbone(self, *, with_text: bool = False) -> Backbone:
        """Describe the features. The text model is loaded only `with_text`."""
        aligned = self.image.text is not None and self.options.text_model is None
        backbone = Backbone(self.image.name, *self.image.identity, self.precision, aligned=aligned)
        if with_text:
            return replace(backbone, text_model=self.text.name, text_weights_sha256=self.text.weights_sha256)
        return backbone

    def encode_names(self, names: tuple[str, ...]) -> Floats:
        """Return [classes, text width] unit features: the mean over templates of each prompt's unit feature."""
        return self.encode_text(names).mean

    def encode_text(self, names: tuple[str, ...], descriptions: Descriptions | None = None) -> Text:
        """Return the feature of each class, and of each of its prompts."""
        model = self.text
        by_class = make_prompts(names, self.options.templates, descriptions, model)
        prompts = [prompt for its in by_class for prompt in its]
        places = torch.tensor([(label, place) for label, its in enumerate(by_class) for place in range(len(its))])
        is_long = len(prompts) > _PROMPTS_AT_ONCE
        bar = progress("Encoding", len(prompts), "prompts") if is_long else nullcontext(lambda _: None)
        with torch.inference_mode(), _without_tf32(self.device), bar as advance:
            first = model.encode(prompts[:1])
            _check_repeatable(model.name, "prompt", first, model.encode(prompts[:1]))
            features = torch.zeros(len(names), max(map(len, by_class)), first.shape[1])
            for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
                part = slice(start, start + _PROMPTS_AT_ONCE)
                features[places[part].unbind(1)] = normalize(model.encode(prompts[part]).float()).cpu()
                advance(len(prompts[part]))
        mean = normalize(features.mean(dim=1)).numpy()
        if not np.isfinite(mean).all():
            raise RapfError(
                f"{model.name} gave NaN or infinite text features. Its weights are damaged: fetch them again."
            )
        check_told_apart(names, mean, model.name, _IF_DESCRIBED_ALIKE if descriptions else _IF_ALIKE)
        return Text(mean, features.numpy())

    def choose_precision(self, samples: list[Item], layers: tuple[str, ...] = ()) -> None:
        """Try the model on a few images. Refuse it if it is random. `auto` takes the quickest exact precision."""
        check_layers(self.image, layers)
        if self.precision == "int8":
            quick.check_int8(self.image)
        if layers in self._tried or (images := self._decode(samples)[0]) is None:
            return
        candidates = [] if self.precision == "float32" else [self.precision]
        if not self._tried:
            first, second = (self._outputs(images[:1], "float32", 1) for _ in range(2))
            if first is not None and second is not None:
                _check_repeatable(self.image.name, "image", first[0], second[0])
            if has_int8(self.device) and quick.gains_from_int8(self.image):
                candidates.insert(0, "int8")
        self._tried.add(layers)
        if self.options.precision == "auto" and candidates:
            self.precision = self._first_exact(candidates, images, layers)

    def _first_exact(self, precisions: list[str], images: Tensor, layers: tuple[str, ...]) -> str:
        size = len(images) if self.device.type == "cpu" else 1
        full = self._outputs(images, "float32", size, layers)
        for precision in precisions:
            try:
                rounded = self._outputs(images, precision, size, layers)
            except RuntimeError as error:  # 8 bits rest on operators that a later torch may change
                log.info("%s fails in %s (%s), so that is not used.", self.image.name, precision, reason(error))
                continue
            if full is None or rounded is None:
                return self.precision  # `encode` deals with a lack of memory
            cosines = [cosine_similarity(a.float(), b, dim=-1).flatten() for a, b in zip(rounded, full, strict=True)]
            if (least := torch.cat(cosines).min()) >= LEAST_COSINE:  # which NaN is not
                return precision
            log.info("%s is inexact in %s (cosine %.4f), so that is not used.", self.image.name, precision, least)
        return "float32"

    def widths(self, layers: tuple[str, ...]) -> tuple[int, int]:
        """Return the width of the features and of the layers, if any, as a blank image shows them."""
        blank = self.image.transform(Image.new("RGB", (64, 64)))[None]
        features, *inner = self._outputs(blank, "float32", 1, layers) or [torch.empty(0, 0)]  # `encode` reports that
        return features.shape[1], inner[0].shape[2] if inner else 0

    def images_a_batch(self, wanted: Wanted) -> int:
        """A batch holds all the views of its images."""
        return max(1, self.batch_size // max(1, len(wanted.views)))

    def encode(self, items: list[Item], wanted: Wanted = PLAIN) -> Iterator[Shard]:
        """Yield each batch's features: float32, or float16 where they were computed in a lower precision."""
        name, size, step = self.image.name, self.batch_size, self.images_a_batch(wanted)
        batches = [items[start : start + step] for start in range(0, len(items), step)]
        # Autocast keeps the weights that it has cast until its outermost block ends, so they are cast only once.
        with torch.autocast(self.device.type, enabled=False):
            for images, faults in self._decode_ahead(batches, partial(self._decode, wanted=wanted)):
                if images is None:
                    yield Shard(np.empty((0, 0), np.float32), faults)
                    continue
                while (outputs := self._outputs(images, self.precision, size, wanted.layers)) is None:
                    if (size := min(size, len(images)) // 2) == 0:
                        raise RapfError(
                            f"The device '{self.device}' has too little memory for {name} to encode one image. "
                            "Free some, or choose another --device or a smaller --model."
                        )
                    log.warning("Memory ran out, so the batch size is halved to %s.", size)
                if not all(output.isfinite().all() for output in outputs):
                    cause = f"{name} gave NaN or infinite features in {self.precision}."
                    if self.precision == "float32":
                        raise RapfError(f"{cause} Its weights are damaged: fetch them again.")
                    raise RapfError(f"{cause} Run again with --precision float32.")
                features, *layers = (output.numpy() for output in outputs)
                if wanted.views:
                    features = features.reshape(-1, len(wanted.views), features.shape[1])
                yield Shard(features, faults, *layers)

    def _decode(self, items: list[Item], wanted: Wanted = PLAIN) -> Decoded:
        images: list[Tensor] = []
        faults = []
        for item in items:
            picture = try_decode(item, self.upright)
            faults.append(picture if isinstance(picture, str) else "")
            if not isinstance(picture, str):
                images += map(self.image.transform, self._views(picture, item, wanted) if wanted.views else [picture])
        if len({image.shape for image in images}) > 1:
            raise RapfError(
                f"The image processor of {self.image.name} does not bring images to one size, and these differ. "
                "Give it a fixed size or crop in its preprocessor_config.json, or resize the images."
            )
        return torch.stack(images) if images else None, faults

    def _views(self, picture: Image.Image, item: Item, wanted: Wanted) -> Iterator[Image.Image]:
        """Where the model's transform has no size of its own, a view is as large as its image."""
        for view in views_of(picture, item.key, wanted.views, wanted.seed):
            yield view if self._has_one_size else view.resize(picture.size, Image.Resampling.BICUBIC)

    @cached_property
    def _has_one_size(self) -> bool:
        return len({self.image.transform(Image.new("RGB", size)).shape for size in ((64, 48), (48, 96))}) == 1

    def _decode_ahead(self, batches: list[list[Item]], decode: Callable[[list[Item]], Decoded]) -> Iterator[Decoded]:
        """Decode in order, on threads that stay one batch each ahead of the model. Pillow releases the GIL."""
        if not self._decoders or len(batches) == 1:
            yield from map(decode, batches)
            return
        pending: deque[Future[Decoded]] = deque()
        threads = torch.get_num_threads()
        try:  # each decoder gets one of torch's threads, or its small operations would compete with the model's
            with ThreadPoolExecutor(self._decoders, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                for batch in batches:
                    pending.append(pool.submit(decode, batch))
                    if len(pending) > self._decoders:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
        finally:
            torch.set_num_threads(threads)  # the decoders' setting would be the default of later threads

    def _outputs(self, images: Tensor, precision: str, size: int, layers: tuple[str, ...] = ()) -> list[Tensor] | None:
        """Return the features and any layers on the CPU, encoded `size` at a time, or None if memory ran out."""
        mixed = precision not in quick.PRECISIONS
        dtype = getattr(torch, precision) if mixed else None
        encode = partial(encode_with_layers, self.image, layers)
        if self.device.type == "cpu" and not mixed and quick.is_vit(self.image):
            encode = partial(quick.encode_quickly, self.image, precision, layers)
        try:
            # Not inference_mode, under which autocast keeps no weights.
            with torch.no_grad(), _without_tf32(self.device), torch.autocast(self.device.type, dtype, enabled=mixed):
                parts = [encode(part.to(self.device)) for part in images.split(size)]
            features, *inner = (torch.cat(output).cpu() for output in zip(*parts, strict=True))
            return [features.float() if precision == "float32" else features.half(), *inner]
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return None
            raise


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """By default, CUDA rounds a float32 convolution's inputs to TF32, which has no more digits than float16."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_cudnn_flags)
            with suppress(RuntimeError):  # the user's program has made its own choice, with `fp32_precision`
                stack.enter_context(torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False))
        yield


def _check_repeatable(name: str, what: str, first: Tensor, second: Tensor) -> None:
    """Refuse two features of one input that differ by more than rounding."""
    if (first - second).norm() > 1e-4 * first.norm():
        raise RapfError(
            f"{name} gives the same {what} other features each time, so it is random even in evaluation mode. "
            "Turn off the random masking or sampling in its configuration, or choose another model."
        )
