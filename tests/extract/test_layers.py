"""Inner layers, in float32 and in 8 bits, against forward hooks on each library's stock model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

from rapf import RapfError
from rapf.devices import has_int8
from rapf.extract.encode import Encoder
from rapf.extract.encoders import Blocks, ImageEncoder
from rapf.extract.images import Item
from rapf.extract.layers import encode_with_layers
from rapf.extract.options import EncoderOptions, Wanted, given_layers
from rapf.extract.pipeline import encode_to_memory

PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
ITEMS = [Item(f"a/{n}", 0, pixels) for n, pixels in enumerate(PIXELS)]
PATCHES = 16  # they are the last tokens in every model
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SMALL | {"image_size": 32, "patch_size": 8}


def encoder_of(model):
    return Encoder(EncoderOptions(str(model), device="cpu", precision="float32", batch_size=2))


@torch.no_grad()
def check_against_hooks(folder, stock, blocks, has_class_token=True):
    encoder, seen = encoder_of(folder), []
    for block in blocks:
        block.register_forward_hook(lambda _, __, out: seen.append((out[0] if isinstance(out, tuple) else out).clone()))
    stock(pixels := torch.stack([encoder.image.transform(Image.fromarray(each)) for each in PIXELS]))
    expected = {"mean2": seen[1][:, -PATCHES:].mean(dim=1), "mean1": seen[0][:, -PATCHES:].mean(dim=1)}
    if has_class_token:
        expected |= {"cls1": seen[0][:, 0], "cls2": seen[1][:, 0]}
    else:
        with pytest.raises(RapfError, match=r"no class token.*--layers mean2"):
            encode_to_memory(ITEMS, encoder, None, Wanted(("cls2",)))
    found = encode_to_memory(ITEMS, encoder, None, Wanted(tuple(expected)))
    assert np.allclose(found.layers, torch.stack([*expected.values()], dim=1), atol=1e-5)
    assert np.array_equal(found.features, encode_to_memory(ITEMS, encoder, None).features)
    assert not any(module._forward_hooks for module in encoder.image.blocks.modules)
    assert np.allclose(found.features, encoder.image.encode(pixels), atol=1e-5)
    if has_int8(encoder.device):
        encoder.precision = "int8"
        rounded = encode_to_memory(ITEMS, encoder, None, Wanted(tuple(expected)))
        assert np.array_equal(rounded.features, encode_to_memory(ITEMS, encoder, None).features)
        for ours, exact in (rounded.features, found.features), (rounded.layers, found.layers):
            assert np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)
        assert not np.array_equal(rounded.layers, found.layers)


def test_open_clip(tiny_clip):
    stock = open_clip.create_model(f"local-dir:{tiny_clip}").eval()
    check_against_hooks(tiny_clip, stock.encode_image, stock.visual.transformer.resblocks)


@pytest.mark.parametrize(
    ("architecture", "has_class_token"),
    [
        ("vit_tiny_patch16_224", True),
        ("vit_small_patch14_reg4_dinov2", True),
        ("deit_tiny_distilled_patch16_224", True),
        ("beit_base_patch16_224", True),
        ("vit_small_patch16_dinov3", True),
        ("vit_wee_patch16_reg1_gap_256", False),
    ],
)
def test_timm(tmp_path, architecture, has_class_token):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    stock = timm.create_model(architecture, **shape).eval()
    stock.pretrained_cfg["input_size"] = 3, 32, 32
    timm.models.save_for_hf(stock, tmp_path / "vit", model_args=shape, safe_serialization=True)
    check_against_hooks(tmp_path / "vit", stock, stock.blocks, has_class_token)


@pytest.mark.parametrize("pool", ["avg", "max"])
def test_a_model_that_pools_its_patches_keeps_them(tmp_path, pool):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "global_pool": pool}
    stock = timm.create_model("vit_tiny_patch16_224", **shape).eval()
    stock.pretrained_cfg["input_size"] = 3, 32, 32
    timm.models.save_for_hf(stock, tmp_path / "vit", model_args=shape, safe_serialization=True)
    check_against_hooks(tmp_path / "vit", stock, stock.blocks)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vit", {}),
        ("deit", {}),
        ("beit", {}),
        ("dinov2_with_registers", {"num_register_tokens": 4}),
        ("dinov3_vit", {"num_register_tokens": 2}),
        ("clip_vision_model", {}),
        ("siglip_vision_model", {}),
    ],
)
def test_hugging_face(kind, settings):
    stock = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **VISION, **settings)).eval()
    stock.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    blocks = [module for name, module in stock.named_modules() if name.split(".")[-1].isdecimal()]
    check_against_hooks("./vit", stock, blocks, has_class_token=not kind.startswith("siglip"))


def by_hand(block):
    """A model whose tokens are the image's channels."""

    def encode(images):
        return block(images.flatten(2)).sign().mean(dim=1)

    return ImageEncoder("timm", "mine", "0", None, "", to_tensor, encode, blocks=Blocks([block], True, 1))


def in_bfloat16(function):
    block = torch.nn.Module()
    block.forward = function
    encoder = Encoder(EncoderOptions(device="cpu"))
    encoder.image, encoder.precision = by_hand(block), "bfloat16"
    return encoder, encode_to_memory(ITEMS, encoder, None, Wanted(("cls1",)))


def test_layers_may_pass_the_range_of_float16():
    encoder, found = in_bfloat16(lambda tokens: (1e6 * tokens).bfloat16())
    assert encoder.precision == "bfloat16"
    assert np.allclose(found.layers[:, 0], 1e6 / 255 * PIXELS[..., 0].reshape(3, -1), rtol=0.01)


def test_half_precision_is_given_up_if_only_the_layers_are_inexact():
    encoder, _ = in_bfloat16(lambda tokens: tokens**3 if torch.is_autocast_enabled("cpu") else tokens)
    assert encoder.precision == "float32"


def test_threads_that_share_a_model_get_their_own_layers():
    block, both_done = torch.nn.Identity(), Barrier(2, timeout=30)

    def encode(images):
        both_done.wait()
        tokens = block(images)
        both_done.wait()
        return tokens

    model = replace(by_hand(block), encode=encode)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda n: encode_with_layers(model, ("cls1",), torch.full((1, 2, 1), n))[1].item(), [1.0, 2.0])
    assert list(found) == [1, 2]


def test_names_come_as_text_or_as_a_list():
    assert given_layers("cls10, Mean8,") == given_layers(["cls10", "mean8"]) == ("cls10", "mean8")
