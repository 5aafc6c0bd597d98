"""The encoder: from images and class names to features."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from rapf.cache.embeddings import Backbone, Floats, check_told_apart
from rapf.devices import check_precision, has_bfloat16, pick_device
from rapf.errors import RapfError, brief, is_out_of_memory, some
from rapf.extract.encoders import ImageEncoder, TextEncoder, only_weights
from rapf.extract.images import Item, try_decode
from rapf.extract.options import EncoderOptions, ModelSpec, parse_model
from rapf.parallel import cores
from rapf.terminal import log

LEAST_COSINE = 0.999  # between features in half precision and in float32

_PROMPTS_AT_ONCE = 256
_CODE = re.compile(
    r"((class|label|category|cluster) ?|[a-z]{0,3})[_-]?\d[\d_.-]*[a-z]?"  # 7, c0, class_3, n01440764
    r"|[a-z]+[_-]?0\d+|(?=.*\d)[\da-f-]{8,}"  # item_003, or a hash
    r"|(n\d{8}|0\d+)[._ -].*",  # 001.Albatross, n02085620-Chihuahua
    re.IGNORECASE,
)
_IF_ALIKE = (
    "Give them names in words that it knows with --class-file, check that its tokenizer is its own, "
    "or choose another --text-model."
)

_cudnn_flags = Lock()  # they are the whole process's, and a worker encodes on several threads

Decoded = tuple[Tensor | None, list[str]]  # the readable images, stacked, and each image's fault or ""


@dataclass(frozen=True)
class Shard:
    """The outcome for a run of consecutive images."""

    features: Floats  # [images that could be read, width]
    faults: list[str]  # [images]: why each could not be read, or ""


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
        check_precision(self.precision, self.device)
        on_cpu = self.device.type == "cpu"
        self.batch_size = options.batch_size or (16 if on_cpu else 128)  # large batches slow a CPU down
        usual_decoders = max(1, cores() // 8) if on_cpu else min(cores(), 16)
        self._decoders = usual_decoders if options.decoders is None else options.decoders
        self._is_repeatable = False

    @cached_property
    def image(self) -> ImageEncoder:
        self._before_loading("model", self.options.model)
        return load_image_encoder(parse_model(self.options.model, self.options.weights), self.device, self._recorded)

    @cached_property
    def text(self) -> TextEncoder:
        """The text model, or else the image model's own text tower."""
        if self.options.text_model is not None:
            self._before_loading("text_model", self.options.text_model)
            from rapf.extract.encoders.hugging_face import load_text

            return load_text(self.options.text_model, self.device)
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
        model, templates = self.text, self.options.templates
        if codes := [name for name in names if _CODE.fullmatch(name)]:
            log.warning(
                "These class names are codes or begin with one, and go into the prompts as they are: %s. "
                "Give real names with --class-file.",
                some(codes, 3),
            )
        _check_prompts(names, templates, model)
        prompts = [template.replace("{}", name) for name in names for template in templates]
        with torch.inference_mode(), _without_tf32(self.device):
            parts = [model.encode(prompts[n : n + _PROMPTS_AT_ONCE]) for n in range(0, len(prompts), _PROMPTS_AT_ONCE)]
            _check_repeatable(model.name, "prompt", model.encode(prompts[:1]), model.encode(prompts[:1]))
        features = normalize(torch.cat(parts).float()).view(len(names), len(templates), -1)
        if not features.isfinite().all():
            raise RapfError(
                f"{model.name} gave NaN or infinite text features. Its weights are damaged: fetch them again."
            )
        text = normalize(features.mean(dim=1)).cpu().numpy()
        check_told_apart(names, text, model.name, _IF_ALIKE)
        return text

    def choose_precision(self, samples: list[Item]) -> None:
        """Try the model on a few images. Refuse it if it is random, and use float32 if half precision is inexact."""
        is_automatic_half = self.options.precision == "auto" and self.precision != "float32"
        if (self._is_repeatable and not is_automatic_half) or (images := self._decode(samples)[0]) is None:
            return
        if not self._is_repeatable:
            first, second = (self._features(images[:1], "float32", 1) for _ in range(2))
            if first is not None and second is not None:
                _check_repeatable(self.image.name, "image", first, second)
                self._is_repeatable = True
        if not is_automatic_half:
            return
        half, full = self._features(images, self.precision, 1), self._features(images, "float32", 1)
        if half is None or full is None or (cosine := cosine_similarity(half.float(), full).min()) >= LEAST_COSINE:
            return
        log.info("%s is inexact in %s (cosine %.4f), so it runs in float32.", self.image.name, self.precision, cosine)
        self.precision = "float32"

    def encode(self, items: list[Item]) -> Iterator[Shard]:
        """Yield each batch's features: float32, or float16 where they were computed in half precision."""
        name, size = self.image.name, self.batch_size
        batches = [items[start : start + size] for start in range(0, len(items), size)]
        # Autocast keeps the weights that it has cast until its outermost block ends, so they are cast only once.
        with torch.autocast(self.device.type, enabled=False):
            for images, faults in self._decode_ahead(batches):
                if images is None:
                    yield Shard(np.empty((0, 0), np.float32), faults)
                    continue
                while (features := self._features(images, self.precision, size)) is None:
                    if (size := min(size, len(images)) // 2) == 0:
                        raise RapfError(
                            f"The device '{self.device}' has too little memory for {name} to encode one image. "
                            "Free some, or choose another --device or a smaller --model."
                        )
                    log.warning("Memory ran out, so the batch size is halved to %s.", size)
                if not features.isfinite().all():
                    cause = f"{name} gave NaN or infinite features in {self.precision}."
                    if self.precision == "float32":
                        raise RapfError(f"{cause} Its weights are damaged: fetch them again.")
                    raise RapfError(f"{cause} Run again with --precision float32.")
                yield Shard(features.numpy(), faults)

    def _decode(self, items: list[Item]) -> Decoded:
        images, faults = [], []
        for item in items:
            picture = try_decode(item, self.upright)
            faults.append(picture if isinstance(picture, str) else "")
            if not isinstance(picture, str):
                images.append(self.image.transform(picture))
        return torch.stack(images) if images else None, faults

    def _decode_ahead(self, batches: list[list[Item]]) -> Iterator[Decoded]:
        """Decode in order, on threads that stay one batch each ahead of the model. Pillow releases the GIL."""
        if not self._decoders or len(batches) == 1:
            yield from map(self._decode, batches)
            return
        pending: deque[Future[Decoded]] = deque()
        threads = torch.get_num_threads()
        try:  # each decoder gets one of torch's threads, or its small operations would compete with the model's
            with ThreadPoolExecutor(self._decoders, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                for batch in batches:
                    pending.append(pool.submit(self._decode, batch))
                    if len(pending) > self._decoders:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
        finally:
            torch.set_num_threads(threads)  # the decoders' setting would be the default of later threads

    def _features(self, images: Tensor, precision: str, size: int) -> Tensor | None:
        """Return [images, width] on the CPU, encoded `size` at a time, or None if memory ran out."""
        mixed, encode = precision != "float32", self.image.encode
        dtype = getattr(torch, precision) if mixed else None
        try:
            # Not inference_mode, under which autocast keeps no weights.
            with torch.no_grad(), _without_tf32(self.device), torch.autocast(self.device.type, dtype, enabled=mixed):
                parts = [encode(part.to(self.device)) for part in images.split(size)]
            return torch.cat(parts).to("cpu", torch.float16 if mixed else torch.float32)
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


def _check_prompts(names: tuple[str, ...], templates: tuple[str, ...], encoder: TextEncoder) -> None:
    """Tokenizers silently cut a long prompt. Warn of that, and refuse to lose any of the class's name."""
    if encoder.tokens is None:
        return
    count, most = encoder.tokens

    def too_long(template: str, among: list[str]) -> list[str]:
        lengths = count([template.replace("{}", name) for name in among])
        return [name for name, length in zip(among, lengths, strict=True) if length > most]

    for template in templates:
        if not (cut := too_long(template, list(names))):
            continue
        cause = f"{encoder.name} reads {most} tokens of a prompt, so with the template '{brief(template)}'"
        if nameless := too_long(template.partition("{}")[0] + "{}", cut):
            raise RapfError(
                f"{cause} these class names would be cut off: {some(nameless)}. "
                "Shorten the names, or move {} nearer to the start of the template."
            )
        log.warning("%s the prompts of these classes are cut after the name: %s.", cause, some(cut))
