"""A ViT in 8 bits: its linear layer, and when it is chosen. test_layers.py has each library's models."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import timm
import torch
from torch import nn

import rapf
from rapf import Classifier, RapfError
from rapf.devices import has_int8
from rapf.extract import encode, quick
from rapf.extract.encode import Encoder
from rapf.extract.encoders import int8
from rapf.extract.encoders.int8 import Int8Linear
from rapf.extract.encoders.quick_gelu import QuickGelu
from rapf.extract.images import Item
from rapf.extract.options import EncoderOptions
from rapf.extract.pipeline import encode_to_memory

pytestmark = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="8 bits need an x86 processor with AVX2")

ITEMS = [
    Item(f"a/{n}", 0, x) for n, x in enumerate(np.random.default_rng(0).integers(256, size=(7, 32, 32, 3), dtype="u1"))
]


@pytest.fixture
def any_size(monkeypatch):
    """`auto` then takes the tiny model for one that is worth it, and otherwise has only float32."""
    monkeypatch.setattr(quick, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(encode, "has_bfloat16", lambda _: False)


def layer_and_tokens(width, special):
    """Three images' tokens, with a channel that is far larger than the rest, and first tokens that lie apart."""
    torch.manual_seed(0)
    x = torch.randn(3, 60, width) + torch.randn(width)
    x[..., 3] *= 100
    x[:, :special] += 30 * torch.randn(special, width)
    layer = nn.Linear(width, 40).requires_grad_(False)
    layer.weight[:, 3] /= 100
    return layer, x


@pytest.mark.parametrize("kernel", ["1", "0"])
@pytest.mark.parametrize(("width", "special"), [(16, 0), (48, 1), (384, 5), (2048, 1)])
def test_the_layer_is_close_despite_outliers(width, special, kernel, monkeypatch):
    monkeypatch.setenv("RAPF_KERNEL", kernel)
    layer, x = layer_and_tokens(width, special)
    exact = layer(x[2:])
    assert (Int8Linear(layer, x[:2], special)(x[2:]) - exact).std() < 0.02 * exact[0, special:].std(dim=0).mean()


@pytest.mark.parametrize("width", [16, 96, 192, 384, 768, 3072])
@pytest.mark.parametrize("instructions", ["AVX2", "its own"])
def test_the_kernel_rounds_and_scales_as_torch_does(width, instructions, monkeypatch):
    if instructions == "AVX2":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    layer, x = layer_and_tokens(width, 2)
    rounded = Int8Linear(layer, x[:2], 2)
    if rounded._kernel is None:
        pytest.skip("there is no C compiler")
    found, outputs = rounded._rounded(x), rounded(x)
    rounded._kernel = None
    expected = rounded._rounded(x)
    torch.testing.assert_close(found[1::2], expected[1::2], rtol=1e-4, atol=0)
    differ = [ours != theirs for ours, theirs in zip(found[::2], expected[::2], strict=True)]
    assert torch.cat(differ, dim=1).float().mean() < 2e-3
    assert all(part.float().mean() < 1e-2 for part in differ)
    monkeypatch.setattr(rounded, "_rounded", lambda _: found)
    torch.testing.assert_close(outputs, rounded(x))


@pytest.mark.parametrize("kernel", ["1", "0"])
def test_quick_gelu_is_exact_and_hides_no_nan(kernel, monkeypatch):
    monkeypatch.setenv("RAPF_KERNEL", kernel)
    x = torch.cat([torch.linspace(-20, 20, 1001), torch.tensor([-1e4, 1e4, torch.nan])])
    expected = (x.double() * (1.702 * x.double()).sigmoid()).float()
    torch.testing.assert_close(QuickGelu()(x), expected, rtol=1e-6, atol=1e-7, equal_nan=True)


def test_rounding_the_weights_moves_no_images_mean_patch():
    layer, x = layer_and_tokens(256, 1)
    image = x[2:] + 3 * torch.randn(256)
    errors = (Int8Linear(layer, x[:2], 1)(image) - layer(image))[0, 1:]
    assert errors.mean(dim=0).std() < 0.3 * errors.std()


@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows(sign):
    matrix = sign * torch.rand(48, 64, generator=torch.Generator().manual_seed(0))
    matrix[::2, ::2] = 0
    weights, lost = int8._Weights.of(matrix.clone(), rows=5)
    found = weights(torch.full((5, 64), 255, dtype=torch.uint8))
    torch.testing.assert_close(found, 127 * (matrix - lost).sum(dim=1).expand(5, -1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kernel", ["1", "0"])
def test_nan_is_not_rounded_away(kernel, monkeypatch):
    monkeypatch.setenv("RAPF_KERNEL", kernel)
    layer, x = layer_and_tokens(64, 1)
    x[2, 5, 7] = torch.nan
    assert Int8Linear(layer, x[:2], 1)(x[2:])[0, 5].isnan().all()


def test_features_depend_on_no_other_image_batch_or_number_of_threads(tiny_clip):
    def features(items, batch_size, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            encoder = Encoder(EncoderOptions(str(tiny_clip), device="cpu", precision="int8", batch_size=batch_size))
            return encode_to_memory(items, encoder, None).features
        finally:
            torch.set_num_threads(before)

    every = features(ITEMS, 4, 1)
    assert np.array_equal(features(ITEMS[::-1], 7, 3)[::-1], every)
    assert np.array_equal(features(ITEMS[2:3], 1, 2), every[2:3])


def test_the_last_block_skips_the_patches_and_the_model_stays_as_it_was(tiny_clip):
    model = Encoder(EncoderOptions(str(tiny_clip), device="cpu")).image
    images, parts = torch.randn(2, 3, 32, 32), repr(model.module)
    before = model.encode(images)
    first, last = quick._copy_of(model, "int8", all_tokens=False).blocks.modules
    assert sum(isinstance(part, Int8Linear) for part in first.modules()) == 4
    assert last(torch.randn(1, 17, 64)).shape == (1, 1, 64)
    assert repr(model.module) == parts
    assert torch.equal(model.encode(images), before)


@pytest.mark.usefixtures("any_size")
def test_auto_takes_it_and_records_it(cache_with):
    rounded, exact = cache_with(precision="auto").train, cache_with().train
    assert (rounded.backbone.precision, rounded.features.dtype) == ("int8", np.float16)
    assert exact.backbone.precision == "float32"
    assert (
        0.999 < torch.cosine_similarity(torch.tensor(rounded.features).float(), torch.tensor(exact.features)).min() < 1
    )


def test_auto_leaves_a_small_model_alone(cache_with):
    assert cache_with(precision="auto").train.backbone.precision != "int8"


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("otherwise", ["float32", "bfloat16"])
@pytest.mark.parametrize("spoil", [lambda y: y.flip(2), lambda y: y.reshape(7)], ids=["inexact", "broken"])
def test_auto_gives_it_up(tiny_clip, monkeypatch, otherwise, spoil):
    real = Int8Linear.forward
    monkeypatch.setattr(Int8Linear, "forward", lambda layer, x: spoil(real(layer, x)))
    encoder = Encoder(EncoderOptions(str(tiny_clip), device="cpu"))
    encoder.precision = otherwise
    encoder.choose_precision(ITEMS[:4])
    assert encoder.precision == otherwise


@pytest.mark.usefixtures("any_size")
def test_a_program_that_predicts_again_and_again_checks_it_once(tiny_clip, monkeypatch):
    encoder, asked, real = Encoder(EncoderOptions(str(tiny_clip), device="cpu")), [], quick.encode_quickly
    encode_to_memory(ITEMS[:1], encoder, None)
    monkeypatch.setattr(quick, "encode_quickly", lambda *given: asked.append(given[1]) or real(*given))
    encode_to_memory(ITEMS[1:2], encoder, None)
    assert asked == ["int8"]


@pytest.mark.usefixtures("any_size")
def test_auto_reuses_more_exact_features_and_adds_views_like_them(cache_with, passes):
    exact, again = cache_with(), cache_with(precision="auto", views=1)
    assert passes[1:] == [(len(exact.train.labels), 0)]
    assert again.train.backbone.precision == "float32"
    assert np.array_equal(again.train.features, exact.train.features)
    assert np.array_equal(again.train.views, cache_with(views=1, cache_dir="apart").train.views)


def test_auto_reuses_no_features_of_a_precision_that_it_would_not_choose(cache_with):
    cache_with(precision="int8")
    assert cache_with(precision="auto").train.backbone.precision != "int8"


def test_an_encoder_can_be_copied_after_use(tiny_clip):
    encoder = Encoder(EncoderOptions(str(tiny_clip), device="cpu", precision="int8"))
    features = encode_to_memory(ITEMS, encoder, None).features
    assert np.array_equal(encode_to_memory(ITEMS, deepcopy(encoder), None).features, features)


@pytest.mark.parametrize(("learned", "used"), [("float32", "int8"), ("int8", "float32")])
def test_a_model_works_in_another_precision(photos, tiny_clip, learned, used):
    rapf.learn("model.h5", photos / "train", model=tiny_clip, precision=learned, device="cpu", method="ncm")
    files = sorted(photos.glob("train/*/*"))
    own, other = (Classifier.load("model.h5", precision=each, device="cpu").predict(files) for each in (learned, used))
    assert [each.label for each in own] == [each.label for each in other]


def test_other_models_refuse_it(photos, tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "resnet", safe_serialization=True)
    with pytest.raises(RapfError, match=r"not a plain vision transformer.*Leave out --precision"):
        rapf.extract_features(photos, model=tmp_path / "resnet", precision="int8", device="cpu")


@pytest.mark.parametrize("hidden", [170, 176, 192])
def test_an_activation_rounds_an_image_alike_in_any_batch(tiny_clip, hidden):
    model, images = Encoder(EncoderOptions(str(tiny_clip), device="cpu")).image, torch.randn(24, 3, 32, 32)
    for block in model.blocks.modules:
        block.mlp = nn.Sequential(nn.Linear(64, hidden), nn.SiLU(), nn.Linear(hidden, 64))
    encode = partial(quick.encode_quickly, model, "int8", ("mean1", "cls2"))
    assert torch.equal(encode(images)[1], torch.cat([encode(image)[1] for image in images.split(1)]))
