"""Choosing and loading models."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from helpers import shared
from huggingface_hub import constants, hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

import rapf
from rapf import RapfError
from rapf.experiment.paper import differences
from rapf.extract.encode import Encoder
from rapf.extract.encoders import clip
from rapf.extract.options import DEFAULT_MODEL, EncoderOptions
from rapf.files import file_hash


def load(model, weights=None):
    return Encoder(EncoderOptions(model, weights and str(weights), device="cpu")).image


@pytest.fixture
def small_vit_b_16(monkeypatch, tiny_clip):
    """Shrink ViT-B-16 and serve the tiny weights as its download. open_clip's table of tags stays real."""
    tiny = json.loads((tiny_clip / "open_clip_config.json").read_text())["model_cfg"]
    for name in "ViT-B-16", "ViT-B-16-quickgelu":
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, tiny | {"quick_gelu": "quick" in name})
    asked = []

    def download(config, **options):
        asked.append(config["hf_hub"])
        return str(tiny_clip / "open_clip_model.safetensors")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", download)
    return asked


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "ViT-B-16", "ViT-B-16-quickgelu"])
def test_openais_model_gets_quickgelu_by_any_name(small_vit_b_16, model):
    encoder = load(model)
    assert (encoder.name, encoder.activation) == ("ViT-B-16:openai", "QuickGELU")
    assert small_vit_b_16 == ["timm/vit_base_patch16_clip_224.openai/"]


def test_another_tag_gets_its_own_activation(small_vit_b_16):
    assert load("ViT-B-16:laion2b_s34b_b88k").activation == "GELU"


def test_weights_in_any_form_give_the_features_of_the_download(small_vit_b_16, tiny_clip, photos, monkeypatch):
    file = tiny_clip / "open_clip_model.safetensors"
    Path("bare").mkdir()
    torch.save(load_file(file), "bare/weights.bin")
    scripted = torch.nn.Module()  # like OpenAI's file: TorchScript, with three entries that are not weights
    for key, tensor in (
        load_file(file) | dict.fromkeys(["input_resolution", "context_length", "vocab_size"], torch.tensor(1))
    ).items():
        *parents, leaf = key.split(".")
        node = scripted
        for parent in parents:
            if not hasattr(node, parent):
                node.add_module(parent, torch.nn.Module())
            node = getattr(node, parent)
        node.register_buffer(leaf, tensor)
    torch.jit.script(scripted).save("ViT-B-16.pt")
    with pytest.raises(RapfError, match="Could not load"):
        rapf.extract_features(photos, weights="ViT-B-16.pt")
    monkeypatch.setattr(clip, "OPENAI_VIT_B_16_SHA256", file_hash(Path("ViT-B-16.pt")))

    forms = [{}, {"weights": file}, {"weights": "bare"}, {"weights": "bare/weights.bin"}, {"weights": "ViT-B-16.pt"}]
    caches = [
        rapf.load_cache(rapf.extract_features(photos, cache_dir=f"cache{n}", **form)) for n, form in enumerate(forms)
    ]
    assert len({(cache.train.features.tobytes(), cache.train.text.tobytes()) for cache in caches}) == 1
    assert [cache.train.backbone.model.removeprefix(DEFAULT_MODEL) for cache in caches] == [
        "",
        " from open_clip_model.safetensors",
        " from bare",
        " from weights.bin",
        "",
    ]
    doubted = [
        "OpenAI's" in differences("cub200", cache.train.names, cache.train.backbone, cache.provenance)[0]
        for cache in caches
    ]
    assert doubted == [False, True, True, True, False]
    with pytest.raises(RapfError, match="holds OpenAI's ViT-B/16, not ViT-B-16:laion"):
        rapf.extract_features(photos, model="ViT-B-16:laion2b_s34b_b88k", weights="ViT-B-16.pt")
    assert len(small_vit_b_16) == 1


def test_an_offline_hub_serves_what_it_has_and_says_what_it_lacks(small_vit_b_16, tiny_clip, monkeypatch, tmp_path):
    expected = load(DEFAULT_MODEL).weights_sha256
    monkeypatch.setattr(open_clip.factory, "download_pretrained", open_clip.pretrained.download_pretrained)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(RapfError, match="give the file with --weights"):
        load(DEFAULT_MODEL)
    repository, commit = tmp_path / "hub/models--timm--vit_base_patch16_clip_224.openai", "0" * 40
    shutil.copytree(tiny_clip, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    encoder = load(DEFAULT_MODEL)
    assert (encoder.name, encoder.weights_sha256) == (DEFAULT_MODEL, expected)


def test_changed_preprocessing_is_never_answered_with_old_features(tiny_clip, photos):
    config = Path(shutil.copytree(tiny_clip, "model"), "open_clip_config.json")
    before = rapf.load_cache(rapf.extract_features(photos, model="model", decoders=0, precision="float32"))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"preprocess_cfg": {"mean": [0, 0, 0]}}))
    after = rapf.load_cache(rapf.extract_features(photos, model="model", decoders=0, precision="float32"))
    model, transform = open_clip.create_model_from_pretrained("local-dir:model")
    expected = model.eval().encode_image(torch.stack([transform(image) for image in images_in(photos / "test")]))
    assert np.allclose(after.test.features, expected.detach(), atol=1e-5)
    assert not np.allclose(after.test.features, before.test.features, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        ("bare", None, "give it as --weights"),
        ("bare/weights.bin", None, "give it as --weights"),
        ("./absent", None, "Check the path given to --model"),
        ("ViT-B-16", "absent.bin", "Say where the weights are"),
        ("cut", None, "Fetch its config.json again"),
        ("someone/model", "bare", "comes with its own weights"),
        ("hf-hub:someone/model", "bare", "comes with its own weights"),
        ("timm/no_such_net", None, "timm has no model 'no_such_net'"),
    ],
)
def test_a_model_that_is_named_wrongly_gets_its_remedy(model, weights, message):
    for file in Path("bare/weights.bin"), Path("cut/config.json"):
        file.parent.mkdir()
        file.write_text("{")
    with pytest.raises(RapfError, match=message):
        load(model, weights)


def test_a_file_whose_activation_is_unknown_is_refused(tiny_clip):
    with pytest.raises(RapfError, match=r"which activation.*ViT-B-16:TAG"):
        load("ViT-B-16", tiny_clip / "open_clip_model.safetensors")


def test_a_failed_download_says_how_to_supply_the_weights(cli, photos, monkeypatch):
    def refuse(config, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", refuse)
    done = cli("extract", "--dataset", photos)
    assert (done.code, len(done.err.splitlines())) == (1, 1)
    assert all(words in done.err for words in ("no route", f"{clip.OPENAI_VIT_B_16_SHA256}/ViT-B-16.pt ", "--weights"))
    assert not Path("cache").exists()


@pytest.mark.parametrize("model", ["ViT-B-16-SigLIP", "ViT-B-16-SigLIP:webli", "timm/ViT-B-16-SigLIP", "SigLIP"])
def test_a_siglip_name_that_fails_is_given_its_hub_form(monkeypatch, model):
    def refuse(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(open_clip, "create_model_from_pretrained", refuse)
    with pytest.raises(RapfError, match="hf-hub:timm/ViT-B-16-SigLIP"):
        load(model)


@pytest.mark.parametrize("fault", ["no file", "missing tensor", "nan"])
def test_clip_never_goes_on_with_random_or_broken_weights(tiny_clip, photos, fault):
    weights = Path(shutil.copytree(tiny_clip, "model"), "open_clip_model.safetensors")
    state = load_file(tiny_clip / weights.name)
    projection = state.pop("visual.proj")
    weights.unlink()
    if fault != "no file":
        save_file(state | ({"visual.proj": projection * torch.nan} if fault == "nan" else {}), weights)
    with pytest.raises(RapfError, match="NaN" if fault == "nan" else "Could not load"):
        rapf.extract_features(photos, model="model")
    assert not list(Path().rglob("*.h5"))


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PROMPTS = [f"a good photo of a {name}." for name in ("ant", "bee", "cat_fish")]


def save_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "ant", "bee", "cat"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def tiny_bert():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)).eval()
    model.save_pretrained("bert")
    tokenizer = save_tokenizer("bert")
    with torch.no_grad():
        return normalize(
            torch.cat([model(**tokenizer(p, return_tensors="pt")).last_hidden_state.mean(dim=1) for p in PROMPTS])
        )


@pytest.fixture
def tiny_vit():
    """A classifier's checkpoint, which has no pooler: AutoModel would make up a random one."""
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained("vit")
    processor.save_pretrained("vit")
    return model, processor


def images_in(folder):
    return [Image.open(path).convert("RGB") for path in sorted(folder.glob("*/*"))]


@torch.no_grad()
def test_a_hugging_face_model_gives_its_class_token_and_is_not_aligned(photos, tiny_vit, tiny_bert):
    model, processor = tiny_vit
    cache = rapf.load_cache(
        rapf.extract_features(photos, model="vit", text_model="bert", device="cpu", precision="float32")
    )
    expected = model.vit(**processor(images_in(photos / "train"), return_tensors="pt")).last_hidden_state[:, 0]
    assert np.allclose(cache.train.features, expected, atol=1e-5)
    assert np.allclose(cache.train.text, tiny_bert, atol=1e-5)
    assert not cache.train.backbone.aligned  # although the widths are equal


def save_hugging_face_clip():
    text = SMALL | {"vocab_size": 9, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    config = transformers.CLIPConfig(text_config=text, vision_config=SMALL | {"image_size": 32, "patch_size": 8})
    model, processor = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessor(size=32, crop_size=32)
    model.save_pretrained("clip")
    processor.save_pretrained("clip")
    return model, processor, save_tokenizer("clip")


@torch.no_grad()
def test_a_hugging_face_clip_uses_its_own_text_tower(photos):
    model, processor, tokenizer = save_hugging_face_clip()
    tokens = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    expected = model(tokens.input_ids, **processor(images_in(photos / "test"), return_tensors="pt"))
    cache = rapf.load_cache(rapf.extract_features(photos, model="clip", device="cpu", precision="float32"))
    assert np.allclose(normalize(torch.tensor(cache.test.features)), expected.image_embeds, atol=1e-5)
    assert np.allclose(cache.test.text, expected.text_embeds, atol=1e-5)
    assert cache.test.backbone.aligned


@pytest.mark.parametrize("folder", ["vit", "bert"])
def test_a_hugging_face_checkpoint_with_gaps_is_refused(photos, tiny_vit, tiny_bert, folder):
    state = load_file(f"{folder}/model.safetensors")
    save_file(
        {key: value.clone() for key, value in state.items() if "position_embeddings" not in key},
        f"{folder}/model.safetensors",
    )
    with pytest.raises(RapfError, match="would be random"):
        rapf.extract_features(photos, model="vit", text_model="bert")


def test_an_image_model_alone_serves_the_methods_that_need_no_text(cli, photos, tiny_vit, tiny_bert):
    assert "--text-model" in cli("extract", "--dataset", photos, "--model", "vit", "--out", "bare.h5").err
    assert cli("info", "bare.h5").code == 0
    assert cli("run", "--cache", "bare.h5", "--method", "auto", "--base", 1, "--increment", 1).code == 0
    assert cli("learn", "m.h5", "bare.h5").code == 0
    assert cli("learn", "m.h5", photos / "test", "--model", "vit").code == 0
    assert "--text-model" in cli("run", "--cache", "bare.h5", "--method", "rapf", "--base", 1, "--increment", 1).err
    assert (
        "reused" in cli("extract", "--dataset", photos, "--model", "vit", "--text-model", "bert", "--out", "t.h5").err
    )
    bare, with_text = (rapf.load_cache(name).train for name in ("bare.h5", "t.h5"))
    assert bare.text is None
    assert len(with_text.text) == 3
    assert np.array_equal(bare.features, with_text.features)


@pytest.mark.parametrize("form", ["file", "folder"])
@torch.no_grad()
def test_a_timm_model_gives_its_features_before_the_classifier(photos, tiny_bert, form):
    model = timm.create_model("test_resnet.r160_in1k").eval()
    timm.models._hub.save_for_hf(model, "resnet", safe_serialization=True)
    named = {"model": "timm/test_resnet.r160_in1k", "weights": "resnet/model.safetensors"}
    path = rapf.extract_features(
        photos, text_model="bert", device="cpu", precision="float32", **named if form == "file" else {"model": "resnet"}
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([transform(image) for image in images_in(photos / "test")])
    assert np.allclose(
        rapf.load_cache(path).test.features, model.forward_head(model.forward_features(x), pre_logits=True), atol=1e-5
    )


@pytest.mark.parametrize(("kind", "room"), [("open_clip", 75), ("sentences", 510), ("two towers", 75)])
def test_a_cut_prompt_gets_a_warning_and_a_cut_name_is_refused(tiny_clip, tiny_bert, caplog, kind, room):
    if kind == "two towers":
        save_hugging_face_clip()
    model, text_model = "clip" if kind == "two towers" else str(tiny_clip), "bert" if kind == "sentences" else None

    def encode_names(*templates):
        options = EncoderOptions(model, text_model=text_model, templates=templates, device="cpu")
        return Encoder(options).encode_names(("ant", "bee cat"))

    full = encode_names("a " * (room - 2) + "{}")
    assert not caplog.text
    cut = encode_names("a " * (room - 2) + "{} a")
    assert "cut after the name: bee cat." in caplog.text
    assert np.allclose(cut[1], full[1], atol=1e-6)  # the warning is true, to the token
    with pytest.raises(RapfError, match=r"would be cut off: bee cat\."):
        encode_names("a {}", "a " * (room - 1) + "{}")


@pytest.mark.hub
def test_real_models_on_real_images(cli):
    archive, models = (
        shared("data/cifar100-sample.tar.gz"),
        ("timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"),
    )
    try:
        for model in models:
            hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    with tarfile.open(archive) as tar:
        files = [member for member in tar if member.isfile()]
        classes = sorted({Path(member.name).parent.name for member in files})[:20]
        tar.extractall(members=[member for member in files if Path(member.name).parent.name in classes], filter="data")
    assert cli("extract", "--dataset", "cifar100-sample", "--model", models[0], "--text-model", models[1]).code == 0
    printed = json.loads(cli("run", "--increment", 5, "--json").out)
    assert len(printed["runs"][0]["order"]) == 20
    assert printed["last"]["mean"] > 60
