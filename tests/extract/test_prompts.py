"""Single prompts, files of descriptions, and new text for a cache."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import REPOSITORY, blobs, image_tree
from torch.nn.functional import normalize

import rapf
from rapf import RapfError
from rapf.extract import encode
from rapf.extract.descriptions import read_descriptions
from rapf.extract.locate import find_images
from rapf.extract.options import parse_model

ABOUT = {"Cat Fish": ["A catfish has whiskers."], "ant": ["Ants are small.", "An ant digs."], "BEE": ["A bee hums."]}


@pytest.fixture
def unit(cache_with, tiny_clip):
    tower = encode.load_image_encoder(parse_model(str(tiny_clip)), torch.device("cpu")).text
    return lambda *prompts: normalize(tower.encode(list(prompts))).detach().numpy()


def save(content, encoding="utf-8"):
    Path("about.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return "about.json"


def test_each_prompt_is_kept_and_the_text_is_their_mean(cache_with, unit, passes):
    plain = cache_with()
    cache = cache_with(templates="a {}", descriptions=save(ABOUT, "utf-16"))
    prompts, ant = cache.train.prompts, unit("a ant", "Ants are small.", "An ant digs.")
    assert np.allclose(prompts[0], ant, atol=1e-6)
    assert np.allclose(prompts[2], [*unit("a cat_fish", "A catfish has whiskers."), np.zeros(32)], atol=1e-6)
    assert np.allclose(cache.train.text, normalize(torch.tensor(prompts.sum(axis=1))), atol=1e-6)
    alone = cache_with(descriptions="about.json")
    edited = cache_with(descriptions=save(ABOUT | {"BEE": ["A bee stings."]}))
    assert np.allclose(alone.train.prompts[0], ant[1:], atol=1e-6)
    assert np.allclose(edited.train.text[1], unit("A bee stings."), atol=1e-6)
    assert len({each.path for each in (plain, cache, alone, edited)}) == 4
    assert passes == [(16,)]


def test_the_same_prompts_are_not_encoded_again(cache_with, monkeypatch):
    first = cache_with(descriptions=ABOUT)
    monkeypatch.delattr(encode.Encoder, "encode_text")
    assert np.array_equal(cache_with(descriptions=ABOUT, views=1).train.prompts, first.train.prompts)


def test_descriptors_without_the_name_get_a_warning_whose_remedy_works(cache_with, unit, caplog):
    descriptors = {"ant": ["six legs"], "bee": ["stripes"], "cat_fish": ["whiskers"]}
    named = cache_with(descriptions=descriptors, templates="{}, which has {description}")
    assert np.allclose(named.train.text[0], unit("ant, which has six legs"), atol=1e-6)
    cache_with(descriptions=ABOUT)
    assert "do not name" not in caplog.text
    assert np.allclose(cache_with(descriptions=descriptors).train.text[0], unit("six legs"), atol=1e-6)
    assert "--template '{}, which has {description}'" in caplog.text


def test_a_long_sentence_is_cut_with_a_warning_but_never_the_name(cache_with, caplog):
    long = ABOUT | {"BEE": ["A bee " + "hums " * 90]}
    cache_with(descriptions=long)
    assert "1 of the 4 prompts are cut short, in: bee" in caplog.text
    with pytest.raises(RapfError, match="names would be cut off: bee"):
        cache_with(descriptions=long, templates="{description} It is a {}.")


@pytest.mark.parametrize(
    ("ids", "names", "keys"),
    [
        (["0", "1"], ["lawn_mower", "Rüde"], ["Lawn-mower", "ru\u0308de"]),
        (["001.Black_footed_Albatross", "n02085620-Chihuahua"], None, ["Black-footed Albatross", "chihuahua"]),
        (["n1", "n2"], ["Cardigan", "cardigan"], ["Cardigan", "cardigan"]),
        (["n1", "n2"], ["crane", "crane"], ["n1", "crane"]),
        (["C", "C++"], None, ["c", "c++"]),
        (["0", "1"], ["1", "2"], ["1", "2"]),
    ],
)
def test_each_class_finds_its_own_sentences(ids, names, keys):
    content = {"spare": 7, keys[1]: "second", keys[0]: [" first\n one ", "", "again"]}
    found = read_descriptions(save(content, "utf-8-sig"), ids, names or ids)
    assert found.sentences == (("first one", "again"), ("second",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"ant": ["a"], "bees": ["b"]}, "no sentence for 1 of the 2 classes: bee. Did you mean 'bees'"),
        ({"ant": ["a"], "bee": [" "]}, "no sentence for 1"),
        ('{"ant": ["a"], "bee": ["b"], "bee": ["c"]}', "several lists for the class 'bee'"),
        ({"ant": ["a"], "Bee": ["b"], "BEE": ["c"]}, "several lists"),
        ({"ant": ["a"], "bee": {"colour": "gold"}}, "other than a list of sentences under 'bee'"),
        ({"ant": ["a"], "bee": ["b", None]}, "other than a list"),
        ([["ant", "a"], ["bee", "b"]], "does not map class names"),
        ('{"ant": ["a"],\n "bee"', "not JSON.*line 2"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(content, message):
    with pytest.raises(RapfError, match=message):
        read_descriptions(save(content), ["ant", "bee"], ["ant", "bee"])


def test_too_many_sentences_are_refused(cache_with):
    with pytest.raises(RapfError, match="10,001 prompts, and the limit is 10,000"):
        cache_with(descriptions=ABOUT | {"BEE": ["bee"] * 10_001})


def test_new_text_gives_the_cache_that_an_extraction_would(cache_with, cli, photos, passes):
    extras = {"views": 1, "layers": "cls1"}
    expected = cache_with(**extras, templates="a {}", descriptions=save(ABOUT), cache_dir="expected")
    first = cache_with(**extras)
    passes.clear()
    done = cli("prompts", "photos", "--template", "a {}", "--descriptions", "about.json", "--out", "a/b/new.h5")
    new = rapf.load_cache(done.out.strip())
    assert (new.sha256, new.test.images) == (expected.sha256, first.test.images)
    assert "Prompts up to 3 a class Descriptions about.json" in " ".join(cli("info", new.path).out.split())
    assert rapf.load_cache(rapf.encode_prompts(first, out="same.h5")).sha256 == first.sha256

    rapf.encode_prompts(first.path, templates="the {}", out=first.path)
    assert cache_with(**extras).sha256 == first.sha256  # it was no longer taken for done
    assert not passes

    for folder in "a", "photos":
        shutil.move(folder, f"moved/{folder}")
    assert Path(find_images(rapf.load_cache("moved/a/b/new.h5"), "test")[0].source).is_file()


def test_another_models_text_is_not_aligned_and_the_images_model_can_come_back(cache_with, tiny_clip):
    first = cache_with()
    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **size)).save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ant", "bee", "cat"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("bert")
    rapf.encode_prompts(first.path, model="bert", out="bert.h5")
    backbone = rapf.load_cache(rapf.encode_prompts("bert.h5", templates="a {}", out="again.h5")).train.backbone
    assert (backbone.text_model, backbone.aligned) == ("bert", False)
    assert rapf.load_cache(rapf.encode_prompts("bert.h5", model=tiny_clip, out="back.h5")).sha256 == first.sha256


def test_a_model_that_has_changed_is_not_taken_for_the_caches(cache_with, tiny_clip, photos, monkeypatch):
    monkeypatch.setattr(encode, "load_image_encoder", encode.load_image_encoder.__wrapped__)
    config = Path(shutil.copytree(tiny_clip, "model"), "open_clip_config.json")
    path = cache_with(model="model").path
    config.write_text(config.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    with pytest.raises(RapfError, match="not the model that encoded the cache's images"):
        rapf.encode_prompts(path, out="new.h5")
    assert not rapf.load_cache(rapf.encode_prompts(path, model="model", out="new.h5")).train.backbone.aligned


@pytest.mark.parametrize("fits", [True, False])
def test_an_imported_caches_alignment_is_measured(make_cache, unit, tiny_clip, fits):
    names, labels = ["ant", "bee", "cat", "dog", "eel", "fox"], np.arange(60) % 6
    centres = np.roll(unit(*(f"a {name}" for name in names)), 0 if fits else 1, axis=0)
    x = centres[labels] + np.random.default_rng(0).normal(scale=0.01, size=(2, 60, 32))
    path = make_cache(arrays={"train_x": x[0], "train_y": labels, "test_x": x[1], "test_y": labels, "names": names})
    new = rapf.load_cache(rapf.encode_prompts(path, templates="a {}", model=tiny_clip, out="new.h5"))
    assert (new.train.backbone.aligned, new.train.backbone.weights_sha256) == (fits, None)
    forced = rapf.encode_prompts("new.h5", aligned=not fits, out="forced.h5")  # with the same model
    assert rapf.load_cache(forced).train.backbone.aligned != fits


def test_text_of_another_width_cannot_be_called_aligned(make_cache, cache_with, tiny_clip):
    with pytest.raises(RapfError, match="cannot share a space"):
        rapf.encode_prompts(make_cache(arrays=blobs()), model=tiny_clip, aligned=True, out="new.h5")


def test_a_cache_of_version_1_gets_prompts(cache_with, tiny_clip):
    old = rapf.load_cache(REPOSITORY / "tests/fixtures/cache-v1.h5")
    new = rapf.load_cache(rapf.encode_prompts(old.path, templates=["a {}", "the {}"], model=tiny_clip, out="new.h5"))
    assert new.train.prompts.shape == (len(old.train.ids), 2, 32)
    assert np.array_equal(new.test.features, old.test.features)


def test_rows_changed_in_memory_never_pass_for_the_datasets(cache_with):
    cache = cache_with()
    changed = replace(cache, train=replace(cache.train, features=cache.train.features + 1))
    mine = rapf.load_cache(rapf.encode_prompts(changed, templates="my {}", out="cache/mine.h5"))
    assert np.array_equal(mine.train.features, changed.train.features)
    assert rapf.load_cache(dataset=cache.provenance.source).sha256 == cache.sha256
    assert np.array_equal(cache_with(templates="another {}").train.features, cache.train.features)


def test_joined_caches_know_where_their_local_encoder_is(cache_with, unit):
    others = image_tree(Path("others"), {"dog": 3, "eel": 3}, seed=5)
    both = rapf.concat_caches([cache_with(), cache_with(dataset=others)], "both.h5")
    new = rapf.load_cache(rapf.encode_prompts(both, templates="my {}", out="new.h5"))
    assert np.allclose(new.train.text[-1], unit("my eel")[0], atol=1e-5)
    assert find_images(new, "test")[-1].key.startswith("2:eel/")
