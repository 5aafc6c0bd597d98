"""The network, the images and the loop that the methods on images share."""

import math

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from toy_runs import Toy, are_equal, weights_of

from rapf import RapfError
from rapf.extract.encode import load_image_encoder
from rapf.extract.encoders import ImageEncoder
from rapf.extract.images import Item
from rapf.extract.options import parse_model
from rapf.incremental.backbone.images import Images, ImageSource
from rapf.incremental.backbone.model import LinearHead, grown_head
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.training import cosine, descend, sgd
from rapf.incremental.methods import IMAGE_METHODS, find_method
from rapf.incremental.state import flatten, rebuild

CPU = torch.device("cpu")


def encoder_of(model, side=32, **options):
    return ImageEncoder(
        "timm", "tiny", "", None, "", lambda _: torch.zeros(3, side, side), model.eval(), module=model, **options
    )


def test_a_prefix_adds_keys_and_values_to_each_head_and_no_token():
    block = Toy("l2p++").pretrained.blocks[0]
    x, prefix = torch.randn(2, 5, 32), torch.randn(2, 6, 32)
    expected = torch.empty(2, 5, 32)
    for image in range(2):
        q, k, v = block.qkv(x[image]).split(32, dim=1)
        k, v = torch.cat([prefix[image, :3], k]), torch.cat([prefix[image, 3:], v])
        for head in slice(0, 16), slice(16, 32):
            expected[image, :, head] = (q[:, head] @ k[:, head].T / 4).softmax(dim=1) @ v[:, head]
    assert torch.allclose(block.attend(x, prefix), block.out(expected), atol=1e-5)


def test_an_open_clip_network_gives_the_encoders_features_and_a_prefix_lasts_one_pass(tiny_clip):
    encoder = load_image_encoder(parse_model(str(tiny_clip)), CPU)
    network, pixels = Network(encoder), torch.randn(3, 3, 32, 32)
    assert len(network.blocks) == 2
    prompted = network(pixels, {1: torch.randn(3, 4, 64)})
    assert torch.allclose(network(pixels), encoder.encode(pixels), atol=1e-5)
    assert not torch.allclose(prompted, encoder.encode(pixels), atol=1e-2)
    restored = rebuild(flatten({"network": network}, network.nameable()), network.nameable(), CPU)["network"]
    assert torch.equal(restored(pixels), network(pixels))


def test_a_resnet_learns_its_statistics_only_while_it_is_trained():
    network = Network(encoder_of(timm.create_model("test_resnet", num_classes=0), side=64))
    pixels, before = torch.randn(4, 3, 64, 64), weights_of(network)
    with torch.no_grad():
        network(pixels)
    network.requires_grad_(False)(pixels)
    assert are_equal(weights_of(network), before)
    network.requires_grad_()(pixels)
    assert not are_equal(weights_of(network), before)

    refused = []
    for method in IMAGE_METHODS:
        try:
            find_method(method).load()().check_backbone(network)
        except RapfError as error:
            assert "plain ViT" in str(error)
            refused.append(method)
    assert refused == ["l2p++", "dualprompt", "coda", "adam-adapter"]


def test_a_vit_with_rotary_positions_keeps_its_own_blocks():
    model = timm.create_model("eva02_tiny_patch14_224", num_classes=0, img_size=28, depth=1, embed_dim=24)
    network, pixels = Network(encoder_of(model, side=28)), torch.randn(2, 3, 28, 28)
    assert not network.blocks
    assert torch.allclose(network(pixels), model(pixels))


def test_an_epoch_has_each_image_once_with_its_label_in_the_models_normalisation():
    items = [Item(str(row), row, np.asarray(Image.new("RGB", (9, 7), (20 * row, 0, 255)))) for row in range(10)]
    encoder = encoder_of(nn.Identity(), mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 0.1))
    x = Images(ImageSource("train", items, np.zeros((10, 1)), encoder, lambda _: False, CPU), np.arange(10))
    random = np.random.default_rng(0)
    batches = list(x.batches(torch.arange(10), 4, random))
    pixels, y = map(torch.cat, zip(*batches, strict=True))
    assert [len(labels) for _, labels in batches] == [4, 4, 2]
    assert sorted(y.tolist()) == list(range(10)) != y.tolist()
    expected = torch.tensor([[(20 * row / 255 - 0.1) / 0.5, -0.8, 7] for row in y.tolist()])
    assert torch.allclose(pixels, expected[:, :, None, None].expand(-1, -1, 32, 32), atol=1e-5)
    assert [len(y) for _, y in x.batches(torch.arange(10), 4, random, drop_last=True)] == [4, 4]
    assert [len(y) for _, y in x.batches(torch.arange(10), 16, random, drop_last=True)] == [10]


def test_a_frozen_network_sees_each_image_once():
    toy, seen = Toy("finetune"), []
    network = toy.pretrained.fresh(CPU).requires_grad_(False)
    network.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    toy.images[:10].features_by(network)
    found = toy.images[[12, 3, 11]].features_by(network)
    assert seen == [10, 2]
    assert torch.allclose(found, toy.images[[12, 3, 11]].features, atol=1e-5)


def test_a_head_grows_in_both_directions_around_its_old_block():
    old = LinearHead(torch.full((2, 24), 7.0), torch.tensor([1.0, 2.0]))
    head = grown_head(old, 30, 48, np.random.default_rng(0))
    assert (head.weight[:2, :24] == 7).all()
    assert head.bias.tolist() == [1, 2] + [0] * 28
    for rest in head.weight[2:], head.weight[:2, 24:]:
        assert 0.2 < rest.abs().max() <= math.sqrt(3 / 48)


def test_the_loop_takes_sgd_with_momentum_and_steps_its_schedule_by_epoch():
    weight = nn.Parameter(torch.zeros(()))
    last = descend(lambda batch: weight * batch.x, lambda: [(1.0, None)] * 2, sgd([weight], 0.1, 0), cosine, epochs=2)
    assert weight.item() == pytest.approx(-0.1 * (1 + 1.9) - 0.05 * (2.71 + 3.439))
    assert last == pytest.approx(-0.29 - 0.05 * 2.71 / 2)


def test_float16_keeps_gradients_that_are_too_small_for_it():
    for is_float16 in False, True:
        weight = nn.Parameter(torch.zeros(()))
        loss = lambda _, weight=weight: weight.half().float() * 1e-9  # noqa: E731
        descend(loss, lambda: [(None, None)], sgd([weight], 1, 0), cosine, 1, is_float16)
        assert weight.item() == pytest.approx(-1e-9 * is_float16, rel=1e-2, abs=0)


def test_divergence_is_reported_with_its_remedy():
    with pytest.raises(RapfError, match=r"diverged.*--set lr"):
        Toy("finetune", lr=1e30).learn()


def test_a_batch_of_one_image_trains_a_resnet_with_the_statistics_that_it_has():
    network = Network(encoder_of(timm.create_model("test_resnet", num_classes=0)))  # its last maps are 1 by 1
    before = weights_of(network)
    network(torch.randn(1, 3, 32, 32)).sum().backward()
    assert are_equal(weights_of(network), before)
    assert network.tower.conv1[0].weight.grad.any()


def test_a_network_that_is_trained_and_frozen_again_gives_its_new_features():
    toy = Toy("finetune")
    network = toy.pretrained.fresh(CPU).requires_grad_(False)
    before = toy.images.features_by(network)
    network.requires_grad_()(toy.pixels)[:, 0].sum().backward()
    sgd(network.parameters(), 1e-3, 0).step()
    found = toy.images.features_by(network.requires_grad_(False))
    assert torch.equal(found, toy.images.map(network))
    assert not torch.allclose(found, before, atol=1e-3)
