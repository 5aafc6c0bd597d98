"""The default model with its real weights, OpenAI's ViT-B/16, on a few real images."""

import csv
import tarfile
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import shared
from huggingface_hub import hf_hub_download
from PIL import Image

import rapf

pytestmark = pytest.mark.hub

CLASSES = "apple", "bicycle", "castle", "lion"
LEAST_COSINE = 0.9989


@pytest.fixture
def real_photos():
    """Six training and two test images of each class: 32 in all."""
    archive = shared("data/cifar100-sample.tar.gz")
    repository = open_clip.get_pretrained_cfg("ViT-B-16", "openai")["hf_hub"].rstrip("/")
    try:
        hf_hub_download(repository, "open_clip_model.safetensors")
    except OSError as error:
        pytest.skip(f"{repository} is not served here: {error}")
    with tarfile.open(archive) as tar:
        files = sorted((member for member in tar if member.isfile()), key=lambda member: member.name)
        chosen = []
        for split, count in ("train", 6), ("test", 2):
            for name in CLASSES:
                chosen += [member for member in files if f"/{split}/{name}/" in member.name][:count]
        tar.extractall(members=sorted(chosen, key=lambda member: member.offset), filter="data")
    return Path("cifar100-sample")


@torch.no_grad()
def test_the_features_and_layers_are_those_of_stock_open_clip(real_photos):
    cache = rapf.load_cache(rapf.extract_features(real_photos, layers="cls10,cls12,mean8,mean11"))
    layers = torch.cat([torch.tensor(cache.train.layers), torch.tensor(cache.test.layers)])
    ours = torch.cat([torch.tensor(cache.train.features), torch.tensor(cache.test.features)]).float()

    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", pretrained="openai")
    files = [*sorted(real_photos.glob("train/*/*")), *sorted(real_photos.glob("test/*/*"))]
    after = {}
    for number in 8, 10, 11, 12:
        model.visual.transformer.resblocks[number - 1].register_forward_hook(
            lambda _, __, tokens, number=number: after.update({number: tokens})
        )
    stock = model.eval().encode_image(torch.stack([transform(Image.open(file)) for file in files]))
    prompts = open_clip.get_tokenizer("ViT-B-16")([f"a good photo of a {name}." for name in CLASSES])
    of_images = torch.cosine_similarity(ours, stock).min()
    of_text = torch.cosine_similarity(torch.tensor(cache.train.text), model.encode_text(prompts)).min()
    hooked = after[10][:, 0], after[12][:, 0], after[8][:, 1:].mean(dim=1), after[11][:, 1:].mean(dim=1)
    of_layers = torch.cosine_similarity(layers, torch.stack(hooked, dim=1), dim=2).min()
    cosines = f"images {of_images:.6f}, layers {of_layers:.6f}, text {of_text:.6f}"
    print(f"Least cosine in {cache.train.backbone.precision}: {cosines}")
    assert of_layers >= 0.999
    assert ours.shape == (32, 512)
    assert of_images >= LEAST_COSINE
    assert of_text >= LEAST_COSINE


def test_learn_and_predict_need_no_option(real_photos, cli):
    Path("later").mkdir()
    for name in CLASSES[2:]:
        (real_photos / "train" / name).rename(f"later/{name}")
    assert cli("learn", "model.h5", real_photos / "train").code == 0
    assert cli("learn", "model.h5", "later").code == 0
    assert "ViT-B-16:openai (QuickGELU" in cli("info", "model.h5").out
    assert cli("predict", "model.h5", real_photos / "test", "--out", "labels.csv").code == 0
    with Path("labels.csv").open(encoding="utf-8-sig") as file:
        right = [row["label"] == Path(row["source"]).parent.name for row in csv.DictReader(file)]
    print(f"Right: {sum(right)} of {len(right)}")
    assert len(right) == 8
    assert sum(right) >= 7
