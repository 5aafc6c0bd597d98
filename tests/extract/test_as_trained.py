"""Every encoder gets its images and text as in its training, or is refused."""

import argparse
import json
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

import rapf
from rapf import RapfError
from rapf.extract import options
from rapf.extract.encode import Encoder
from rapf.extract.encoders import clip
from rapf.extract.options import EncoderOptions

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TEXT = SMALL | {"vocab_size": 9, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
WORDS = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "ant", "bee", "cat"])}
EXACT = {"device": "cpu", "precision": "float32", "decoders": 0}


@pytest.fixture
def extract(photos):
    return lambda **given: rapf.load_cache(rapf.extract_features(photos, **EXACT, **given)).test


def saved(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model.eval()


def text_of(names, **given):
    return Encoder(EncoderOptions(templates=("a {}",), device="cpu", **given)).encode_names(names)


def test_a_clip_without_its_tokenizer_serves_only_where_no_text_is_needed(extract, photos):
    saved(transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=VISION)), "tuned")
    with pytest.raises(RapfError, match="tuned has no tokenizer"):
        extract(model="tuned")
    rapf.learn("m.h5", photos / "train", method="ncm", model="tuned", **EXACT)
    assert len(list(rapf.Classifier.load("m.h5", **EXACT).predict(photos / "test"))) == 5


def test_a_text_model_without_its_tokenizer_is_refused():
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)).save_pretrained("bert")
    with pytest.raises(RapfError, match="bert has no tokenizer"):
        text_of(("ant",), text_model="bert")


def test_an_open_clip_folder_without_its_tokenizer_is_refused(tiny_clip):
    file = Path(shutil.copytree(tiny_clip, "tuned"), "open_clip_config.json")
    config = json.loads(file.read_text())
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = "some/bert"
    file.write_text(json.dumps(config))
    transformers.BertConfig().save_pretrained("tuned")
    with pytest.raises(RapfError, match="tuned has no tokenizer"):
        text_of(("ant",), model="tuned")


def test_names_that_get_one_feature_are_refused_unless_they_are_one_name():
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)).save_pretrained("bert")
    transformers.BertTokenizer(vocab=WORDS).save_pretrained("bert")
    with pytest.raises(RapfError, match=r"cannot tell these classes apart.*: 犬, 猫\. "):
        text_of(("ant", "犬", "bee", "猫"), text_model="bert")
    text = text_of(("ant", "bee", "ant", "Bee"), text_model="bert")
    assert np.allclose(text[:2], text[2:], atol=1e-6)


def test_a_tokenizer_or_processor_of_another_model_is_refused(extract):
    saved(transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)), "tuned")
    transformers.BertTokenizer(vocab=WORDS | {"photo": 9}).save_pretrained("tuned")
    with pytest.raises(RapfError, match="cannot encode what its tokenizer gives"):
        extract(model="tuned")
    transformers.BertTokenizer(vocab=WORDS).save_pretrained("tuned")
    transformers.ViTImageProcessor().save_pretrained("tuned")
    with pytest.raises(RapfError, match="cannot encode what its image processor gives"):
        extract(model="tuned")


def test_a_text_model_with_no_padding_token_reads_each_prompt_as_if_alone():
    transformers.GPT2Model(transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1)).save_pretrained("gpt")
    vocabulary = {"a": 0, "b": 1, "c": 2, "Ġ": 3, "<|endoftext|>": 4}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("gpt")
    together, alone = (text_of(names, text_model="gpt") for names in [("b", "ccc"), ("b",)])
    assert np.allclose(together[0], alone[0], atol=1e-5)


def test_a_timm_folder_that_does_not_give_its_normalisation_is_refused(extract):
    timm.models._hub.save_for_hf(timm.create_model("test_vit", num_classes=0), "vit", safe_serialization=True)
    Path("vit/config.json").write_text('{"architecture": "test_vit"}')
    with pytest.raises(RapfError, match=r"normalised in training.*timm/test_vit\.TAG"):
        extract(model="vit")


@pytest.mark.parametrize("role", ["model", "text_model"])
@torch.no_grad()
def test_siglip_reads_lower_case_padded_on_the_right_with_no_mask(role):
    model = saved(transformers.SiglipModel(transformers.SiglipConfig(text_config=TEXT, vision_config=VISION)), "siglip")
    transformers.BertTokenizer(vocab=WORDS, do_lower_case=False, padding_side="left").save_pretrained("siglip")
    tokens = torch.tensor([[2, 5, 6, 3, 0] + [0] * 59, [2, 5, 7, 8, 3] + [0] * 59])
    expected = normalize(model.get_text_features(tokens).pooler_output)
    assert np.allclose(text_of(("Ant", "bee cat"), **{role: "siglip"}), expected, atol=1e-5)


@torch.no_grad()
def test_mae_sees_the_whole_image_and_gives_the_same_features_twice(extract, photos):
    saved(transformers.ViTMAEModel(transformers.ViTMAEConfig(initializer_range=0.2, **VISION)), "mae")
    first, second = (extract(model="mae", cache_dir=folder) for folder in "ab")
    images = [Image.open(path).convert("RGB") for path in sorted(photos.glob("test/*/*"))]
    pixels = transformers.AutoImageProcessor.from_pretrained("mae")(images, return_tensors="pt")
    whole = transformers.ViTMAEModel.from_pretrained("mae", mask_ratio=0.0)(**pixels).last_hidden_state[:, 0]
    assert np.array_equal(first.features, second.features)
    assert np.allclose(first.features, whole, atol=1e-5)
    assert json.loads(first.backbone.preprocessing)["mask_ratio"] == 0  # so no masked features are reused


@pytest.fixture
def tiny_weights(monkeypatch, tiny_clip):
    """Shrink some of open_clip's architectures to fit these weights. Its table of tags stays real."""
    tiny = json.loads((tiny_clip / "open_clip_config.json").read_text())["model_cfg"]
    for name in "MobileCLIP-B", "ViT-H-14-quickgelu", "ViT-S-32-alt":
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, tiny)
    return tiny_clip / "open_clip_model.safetensors"


def test_untagged_weights_get_the_preprocessing_on_which_the_tags_agree(extract, tiny_weights):
    untagged = extract(model="MobileCLIP-B", weights=tiny_weights)
    tagged = extract(model="MobileCLIP-B:datacompdr", weights=tiny_weights, cache_dir="tagged")
    assert np.array_equal(untagged.features, tagged.features)
    with pytest.raises(RapfError, match=r"which preprocessing.*ViT-H-14-quickgelu:TAG.*dfn5b"):
        extract(model="ViT-H-14-quickgelu", weights=tiny_weights)


def test_untagged_timm_weights_are_refused_where_the_tags_differ(extract, photos):
    for name in "resnet18", "test_resnet":
        save_file(timm.create_model(name).state_dict(), f"{name}.safetensors")
    assert len(extract(model="timm/test_resnet", weights="test_resnet.safetensors").features) == 5
    with pytest.raises(RapfError, match=r"which preprocessing.*timm/resnet18\.TAG.*tv_in1k"):
        extract(model="timm/resnet18", weights="resnet18.safetensors")


def test_the_wrong_preprocessing_stays_in_a_classifier_and_out_of_a_new_cache(
    extract, photos, tiny_weights, monkeypatch, caplog
):
    given = {"model": "MobileCLIP-B", "weights": tiny_weights}
    with monkeypatch.context() as earlier:
        earlier.setattr(clip, "_untagged_preprocessing", lambda *_: {})
        earlier.setattr(options, "_ENCODERS_VERSION", 1)
        wrong = extract(**given)
        rapf.learn("old.h5", photos, **given, **EXACT)
        expected = list(rapf.Classifier.load("old.h5", **EXACT).predict(photos / "test"))
    assert not np.allclose(extract(**given).features, wrong.features, atol=1e-2)
    assert list(rapf.Classifier.load("old.h5", **EXACT).predict(photos / "test")) == expected
    assert "a preprocessing that no weights of MobileCLIP-B have" in caplog.text


class Runs:
    def __reduce__(self):
        return exec, ("open('ran', 'w').close()",)


@pytest.mark.parametrize("library", ["open_clip", "folder", "timm"])
def test_a_training_checkpoint_gives_its_weights_and_none_of_its_code_runs(extract, tiny_clip, tiny_weights, library):
    state = timm.create_model("test_resnet").state_dict() if library == "timm" else load_file(tiny_weights)
    extras = {"lr": np.cos(0.5), "rng": np.arange(3), "args": argparse.Namespace(out=Path("logs")), "hook": Runs()}
    extras["losses"] = defaultdict(list, train=[np.float32(1), np.float32(2)])
    found = []
    for name, checkpoint in ("plain", state), ("full", {"state_dict": state, "optimizer": extras}):
        Path(name).mkdir()
        torch.save(checkpoint, file := f"{name}/epoch_1.bin")
        shutil.copy(tiny_clip / "open_clip_config.json", name)
        named = partial(extract, model="timm/test_resnet" if library == "timm" else "ViT-S-32-alt", weights=file)
        found.append(extract(model=name) if library == "folder" else named())
    assert found[0].backbone.weights_sha256 == found[1].backbone.weights_sha256
    assert not Path("ran").exists()


def test_a_processor_with_no_size_of_its_own_gets_views_as_large_as_their_images(photos):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained("net")
    transformers.ViTImageProcessor(do_resize=False).save_pretrained("net")
    views = rapf.load_cache(rapf.extract_features(photos, model="./net", views=2, **EXACT)).train.views
    assert (views.shape, np.array_equal(views[:, 0], views[:, 1])) == ((11, 2, 8), False)
    Image.new("RGB", (50, 20)).save(photos / "train/ant/0.png")
    with pytest.raises(RapfError, match="does not bring images to one size"):
        rapf.extract_features(photos, model="./net", **EXACT)
