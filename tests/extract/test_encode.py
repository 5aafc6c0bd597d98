"""Batch size, precision and memory, with encoders made for the purpose."""

import threading
import tracemalloc
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.functional import to_tensor

from rapf import RapfError, devices, load_cache
from rapf.extract import encode, pipeline
from rapf.extract.encode import Encoder, load_image_encoder
from rapf.extract.encoders import ImageEncoder, TextEncoder
from rapf.extract.extraction import Extraction
from rapf.extract.images import ImageSet, Item, decode
from rapf.extract.options import EncoderOptions, Request, parse_model

CPU = torch.device("cpu")
EXACT, HALF = "float32", "bfloat16"


def items(count, side=2):
    pixels = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    return [Item(f"{n % 2}/{n}", n % 2, image) for n, image in enumerate(pixels)]


def encoder(function):
    return ImageEncoder("timm", "mine", "0", None, "", to_tensor, function)


def encoders(model, precision, decoders=0):
    """Run the model in a precision that was chosen automatically, whether or not this CPU has it."""
    made = Encoder(EncoderOptions(device="cpu", batch_size=8, decoders=decoders))
    made.image, made.precision = model, precision
    return made


def features(images, model, precision, decoders=0):
    return np.concatenate([batch.features for batch in encoders(model, precision, decoders).encode(images)])


def chosen_precision(images, model):
    half = encoders(model, HALF)
    half.choose_precision(images)
    return half.precision


def cuda_is_full():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("fail", [cuda_is_full, lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_the_batch_is_halved_until_it_fits_and_stays_so(fail, caplog):
    sizes = []

    def fits_three(images):
        sizes.append(len(images))
        return fail() if len(images) > 3 else images.flatten(1)

    found = features(items(13), encoder(fits_three), EXACT)
    assert sizes == [8, 4, 2, 2, 2, 2, 2, 2, 1]
    assert np.array_equal(found, features(items(13), encoder(torch.nn.Flatten()), EXACT))
    assert "halved to 2" in caplog.text
    with pytest.raises(RapfError, match="too little memory for mine to encode one image"):
        features(items(3), encoder(lambda _: fail()), EXACT)


def test_another_fault_is_not_taken_for_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        features(items(3), encoder(torch.nn.Linear(5, 5)), EXACT)


def test_decoding_threads_keep_the_order():
    model = encoder(torch.nn.Flatten())
    assert np.array_equal(features(items(50), model, EXACT, decoders=3), features(items(50), model, EXACT))


@pytest.mark.parametrize(("native", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_gets_bfloat16_if_it_has_the_instructions(monkeypatch, native, precision):
    for module in devices, encode:
        monkeypatch.setattr(module, "has_bfloat16", lambda _: native)
    assert Encoder(EncoderOptions(device="cpu")).precision == precision


def test_bfloat16_is_close_to_float32_and_casts_each_weight_once(tiny_clip):
    model = load_image_encoder(parse_model(str(tiny_clip)), CPU)
    cast = []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                cast.append(id(args[0]))
            return function(*args, **kwargs or {})

    images = items(24, side=32)
    with Casts():
        half = features(images, model, HALF)
    times = Counter(cast)
    assert len(times) > 8
    assert sum(count > 1 for count in times.values()) <= 2  # the model casts its two small embeddings itself
    assert half.dtype == np.float16
    assert 0.999 < torch.cosine_similarity(torch.tensor(half), torch.tensor(features(images, model, EXACT))).min() < 1
    assert chosen_precision(images[:4], model) == HALF


@torch.no_grad()
def test_patches_are_embedded_in_float32_under_bfloat16(tiny_clip):
    ours = load_image_encoder(parse_model(str(tiny_clip)), CPU)
    stock, images = open_clip.create_model(f"local-dir:{tiny_clip}").eval(), torch.randn(4, 3, 32, 32)
    patches = stock.visual.conv1(images).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(ours.encode(images), stock.encode_image(images))
        stock.visual.conv1.register_forward_hook(lambda *_: patches)
        assert torch.equal(ours.encode(images), stock.encode_image(images))


@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_a_model_that_half_precision_changes_runs_in_float32(error):
    def fragile(images):
        return images.flatten(1) + (error if torch.is_autocast_enabled("cpu") else 0)

    assert chosen_precision(items(4), encoder(fragile)) == EXACT


def test_features_are_never_all_in_memory(monkeypatch):
    """Whether they are encoded, verified or taken from another cache."""
    width, images = 8192, items(1000)
    text = TextEncoder("mine", "0", lambda prompts: torch.eye(len(prompts), 4))
    model = encoder(lambda batch: batch.flatten(1)[:, :1].repeat(1, width) + 1)
    model = replace(model, transform=lambda picture: to_tensor(picture.resize((2, 2))))
    monkeypatch.setattr(encode, "load_image_encoder", lambda *_: model)
    monkeypatch.setattr(Encoder, "text", text)
    monkeypatch.setattr(pipeline, "_BYTES_A_SHARD", 2**20)
    monkeypatch.setattr("rapf.cache.container._BYTES_A_BLOCK", 2**20)
    dataset = ImageSet("wide", ("0", "1"), ("ant", "bee"), images[:900], images[900:], "by hand")
    usual = EncoderOptions("mine", text_model="mine", device="cpu", precision=EXACT, decoders=0)
    Extraction(replace(dataset, train=images[:2]), Request(usual, Path("first"))).run()  # lest imports be counted
    for template, views in ("a {}", 0), ("a {}", 0), ("the {}", 1), ("the {}", 2):
        request = Request(replace(usual, templates=(template,)), Path("cache"), views=views)
        tracemalloc.start()
        path = Extraction(dataset, request).run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (1 + views) * load_cache(path).train.features.nbytes / 4


def test_decoding_on_threads_hides_no_later_warning(monkeypatch):
    """The first thread to start on an image is the first to finish, while the second is still at work."""
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()
    real_open, filters = Image.open, list(warnings.filters)
    Image.new("RGB", (2, 2)).save("a.png")

    def slow_open(path):
        mine, awaited = (second_in, first_out) if first_in.is_set() else (first_in, second_in)
        mine.set()
        assert awaited.wait(30)
        return real_open(path)

    monkeypatch.setattr(Image, "open", slow_open)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(decode, Item("a", 0, "a.png"), False)
        assert first_in.wait(30)
        second = pool.submit(decode, Item("a", 0, "a.png"), False)
        first.result()
        first_out.set()
        second.result()
    assert warnings.filters == filters


def test_on_cuda_no_convolution_runs_in_tf32_and_the_setting_is_put_back(monkeypatch):
    allowed = []

    def note(inputs):
        allowed.append(torch.backends.cudnn.allow_tf32)
        return torch.eye(len(inputs), 4)

    made = encoders(encoder(note), EXACT)
    made.device, made.text = torch.device("cuda"), TextEncoder("mine", "0", note)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    list(made.encode(items(2)))
    made.encode_names(("ant", "bee"))
    assert set(allowed) == {False}
    assert torch.backends.cudnn.allow_tf32


def test_a_model_that_stays_random_is_refused():
    noisy = encoders(encoder(lambda images: torch.dropout(images.flatten(1), 0.5, True)), EXACT)
    noisy.text = TextEncoder("mine", "0", lambda prompts: torch.rand(len(prompts), 4))
    with pytest.raises(RapfError, match="same image other features each time"):
        noisy.choose_precision([Item("unreadable", 0, "absent.png"), *items(2, side=8)])
    with pytest.raises(RapfError, match="same prompt other features each time"):
        noisy.encode_names(("ant", "bee"))
