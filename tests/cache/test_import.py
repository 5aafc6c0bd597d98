"""Embeddings as other tools save them. Every form must give the cache that the plain form gives."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import save_file

import rapf
from rapf import RapfError

A = blobs()
NAMES = A["names"].tolist()
T = {name: torch.tensor(array) for name, array in A.items() if name != "names"}
ORDER = "train_x", "train_y", "test_x", "test_y", "text", "names"
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def imported(path, **options):
    return rapf.load_cache(rapf.import_features(path, **options))


def assert_plain(cache, text=True, names=True):
    for name, split in ("train", cache.train), ("test", cache.test):
        assert np.array_equal(split.features, A[f"{name}_x"])
        assert np.array_equal(split.labels, A[f"{name}_y"])
    assert np.array_equal(cache.train.text, A["text"]) if text else cache.train.text is None
    assert cache.train.backbone.aligned == text
    assert not names or list(cache.train.names) == NAMES


def each(kind, change):
    return {f"{split}_{kind}": change(A[f"{split}_{kind}"]) for split in ("train", "test")}


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test text_features class_names",
        "X_train Y_train X_val Y_val text_embeddings classes",
        "train_features train_labels test_features test_labels zeroshot_weights classnames",
        "train_embeddings train_targets valid_embeddings valid_targets txt_emb label_names",
        "trainX trainY testX testY clip_weights target_names",
        "Xtr ytr Xte yte text names",
        "train/image_features train/labels test/image_features test/labels text_feats names",
        "cars_train_feats cars_train_labels cars_test_feats cars_test_labels class_embeddings categories",
    ],
)
def test_the_usual_names_for_arrays(keys):
    extras = {"file_names": np.array(["a.jpg"] * 120), "train_paths": np.arange(120), "logit_scale": 100}
    np.savez_compressed("a.npz", **dict(zip(keys.split(), map(A.get, ORDER), strict=True)), **extras)
    assert_plain(imported("a.npz"))


@pytest.mark.parametrize(
    "changes",
    [
        each("x", lambda x: x.astype(">f8")),
        each("x", lambda x: x[:, None]),
        each("x", lambda x: x[:, :, None, None]),
        each("x", lambda x: x[None]),
        each("x", np.transpose),
        each("x", lambda x: np.fromiter(x, object)),
        each("y", lambda y: y[:, None]),
        each("y", lambda y: y[None].astype("u1")),
        each("y", lambda y: y.astype("f2")),
        each("y", lambda y: np.eye(6)[y]),
        each("y", lambda y: np.eye(6, dtype=bool)[y]),
        each("y", lambda y: y + 1),
        each("y", lambda y: y * 7 + 3),
        each("y", lambda y: (y * 2 + 1).astype(str)),
        each("y", lambda y: y.astype(object)),
        each("y", lambda y: A["names"][y]),
        each("y", lambda y: A["names"][y].astype("S")),
        each("y", lambda y: A["names"][y].astype(object)),
        {"text": A["text"].T},
        {"text": A["text"][:, None].astype("f8")},
        {"names": A["names"].astype(object)},
        {"names": np.fromiter(A["names"], object)},
        {"names": A["names"].astype("S")[:, None]},
        {"names": dict(zip(NAMES[::-1], range(5, -1, -1), strict=True))},
        {"names": dict(enumerate(NAMES, start=1))} | each("y", lambda y: y + 1),
        {"val_x": A["train_x"], "val_y": A["train_y"]},
    ],
)
def test_the_usual_types_shapes_and_labels(make_cache, changes):
    assert_plain(rapf.load_cache(make_cache(**changes)))


def test_string_labels_follow_the_names_and_not_the_alphabet(make_cache):
    names = np.array(list("fedcba"))
    cache = rapf.load_cache(make_cache(names=names, **each("y", lambda y: names[y])))
    assert_plain(cache, names=False)
    assert cache.sha256 == rapf.load_cache(make_cache(names=names)).sha256
    alone = rapf.load_cache(make_cache(names=None, text=None, **each("y", lambda y: names[y]))).train
    assert (alone.names, alone.labels.tolist()) == (tuple("abcdef"), (5 - A["train_y"]).tolist())


def test_a_subset_of_the_classes_keeps_its_own_names_and_text(make_cache, caplog):
    kept = {split: np.isin(A[f"{split}_y"], [0, 2, 5]) for split in ("train", "test")}
    train = rapf.load_cache(make_cache(**{name: A[name][kept[name[:-2]]] for name in ORDER[:4]})).train
    assert (train.ids, train.names) == (("0", "2", "5"), ("class 0", "class 2", "class 5"))
    assert np.array_equal(train.text, A["text"][[0, 2, 5]])
    assert "left out: class 1, class 3, class 4" in caplog.text


@pytest.mark.parametrize("axis", [0, 1])
def test_several_prompts_a_class_are_averaged(make_cache, axis):
    text = np.stack([3 * np.eye(6, 16), np.eye(6, 16, 6)], axis)
    assert np.allclose(rapf.load_cache(make_cache(text=text)).train.text, (np.eye(6, 16) + np.eye(6, 16, 6)) / 2**0.5)


@pytest.mark.parametrize("transposed", [False, True])
def test_squares_are_read_the_right_way_round(make_cache, transposed):
    square, turn = blobs(classes=16, rows=1), np.transpose if transposed else np.asarray
    train = rapf.load_cache(
        make_cache(arrays=square, **{n: turn(square[n]) for n in ("train_x", "test_x", "text")})
    ).train
    assert np.array_equal(train.text, square["text"])
    assert np.array_equal(train.features, square["train_x"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (each("y", lambda y: np.maximum(y, 1)), "5 different labels, from 1 to 5, but .* 6 classes"),
        ({"names": np.array(["name", *NAMES]), "text": None}, "6 different labels, from 0 to 5, but .* 7 classes"),
        ({"names": None, "text": np.tile(A["text"], (2, 1))}, "for 12 classes"),
        ({"names": np.arange(120).astype(str), "text": None} | each("y", lambda y: 2 * y), "for 120 classes"),
        ({"names": None} | each("y", lambda y: A["names"][y]), "Add an array `names`"),
        (each("y", lambda y: np.array(list("abcdef"))[y]), "not among the names: a, b"),
        ({"names": np.array(list("aacdef"))} | each("y", lambda y: np.array(list("aacdef"))[y]), "repeat a"),
        ({"train_y": A["names"][A["train_y"]]}, "names and the other with numbers"),
        ({"train_y": np.full((120, 6), 1 / 6)}, "not one-hot, in row 0"),
        ({"train_y": np.array([None, *A["names"][A["train_y"][1:]]])}, "missing values"),
        ({"train_x": np.ones((120, 5, 16))}, "pool over tokens"),
        ({"train_x": np.ones((120, 16), "V2")}, "bfloat16"),
        ({"text": A["text"][[0, 1, 2, 3, 4, 4]]}, "cannot tell these classes apart.*: class 4, class 5"),
        ({"text": np.ones((6, 6, 16))}, r"shape \(6, 6, 16\)"),
        ({"train_features": A["train_x"]}, "train_x, train_features could each be train_x"),
        ({"train_x": np.ones((120, 32_769), "f2")}, "32,769 numbers a row, and the limit is 32,768"),
        ({"train_x": np.ones((50_001, 2)), "train_y": np.arange(50_001)}, "50,001 classes, and the limit is 50,000"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(make_cache, changes, message):
    with pytest.raises(RapfError, match=message):
        make_cache(**changes)
    assert not Path("cache").exists()


def test_classes_of_one_name_may_share_a_text_feature(make_cache):
    names, text = np.array([*NAMES[:5], "Class_4"]), A["text"][[0, 1, 2, 3, 4, 4]]
    assert np.array_equal(rapf.load_cache(make_cache(names=names, text=text)).train.text, text)


def test_key_says_which_array_is_which(cli):
    np.savez("a.npz", *map(A.get, ORDER))
    assert "lacks train_x, train_y, test_x, test_y; it holds arr_0" in cli("import", "a.npz").err
    assert "no role 'train'" in cli("import", "a.npz", "--key", "train=arr_0").err
    assert "no array called arr_9" in cli("import", "a.npz", "--key", "text=arr_9").err
    assert cli("import", "a.npz", *(f"--key={role}=arr_{n}" for n, role in enumerate(ORDER))).code == 0
    assert_plain(rapf.load_cache())


def test_one_set_is_split_only_when_asked():
    np.savez("a.npz", features=A["train_x"], labels=A["train_y"])
    with pytest.raises(RapfError, match="--test-fraction"):
        imported("a.npz")
    cache = imported("a.npz", test_fraction=0.25)
    assert (cache.train.counts().tolist(), cache.test.counts().tolist()) == ([15] * 6, [5] * 6)
    found = {
        x.tobytes(): y for split in (cache.train, cache.test) for x, y in zip(split.features, split.labels, strict=True)
    }
    assert found == {x.tobytes(): y for x, y in zip(A["train_x"], A["train_y"], strict=True)}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        T | {"names": NAMES, "epoch": 3, "model": "ViT-B/16"},
        A,
        A | {"names": A["names"].astype(object), "train_y": list(A["train_y"])},
        T | {"train_x": torch.nn.Parameter(T["train_x"]), "test_y": A["test_y"].tolist(), "classes": tuple(NAMES)},
        T | {"train_x": list(T["train_x"].split(32)), "train_y": list(T["train_y"].split(32)), "names": NAMES},
        T | {"train_x": list(T["train_x"].split(40)), "train_y": list(T["train_y"].split(40)), "names": NAMES},
        T | {"test_x": list(T["test_x"][:, None]), "test_y": list(T["test_y"]), "names": NAMES},
        T | {"classes": NAMES, "class_to_idx": {name: n for n, name in enumerate(NAMES)}},
        {split: (T[f"{split}_x"], T[f"{split}_y"]) for split in ("train", "test")}
        | {"text": T["text"], "names": NAMES},
        {split: {"features": T[f"{split}_x"], "labels": T[f"{split}_y"]} for split in ("train", "test")}
        | {"meta": {"text_features": T["text"].T, "class_names": NAMES}},
    ],
)
def test_torch_files(content, zipped):
    torch.save(content, "a.pth", _use_new_zipfile_serialization=zipped)
    assert_plain(imported("a.pth"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("file", ["a.pt", "a.safetensors"])
def test_tensors_keep_their_values_in_every_precision(file, dtype):
    tensors = T | {"train_x": T["train_x"].to(dtype)}
    if file == "a.pt":
        torch.save(tensors | {"names": NAMES}, file)
    else:
        save_file(tensors, file, {"names": json.dumps(NAMES), "format": "pt"})
    train = imported(file).train
    assert np.array_equal(train.features, tensors["train_x"].float())
    assert (list(train.names), train.labels.tolist()) == (NAMES, A["train_y"].tolist())


def test_a_tip_adapter_folder():
    Path("dtd").mkdir()
    files = {"keys_20shots": T["train_x"].T, "values_20shots": torch.eye(6)[T["train_y"]].half()}
    files |= {"test_f": T["test_x"], "test_l": T["test_y"], "val_f": T["train_x"], "val_l": T["train_y"]}
    for name, tensor in files.items():
        torch.save(tensor, f"dtd/{name}.pt")
    torch.save(torch.nn.Linear(2, 2), "dtd/best_F_20shots.pt")
    assert_plain(imported("dtd"), text=False, names=False)
    assert rapf.run(rapf.load_cache(dataset="dtd"), method="ncm").last.mean == 100

    torch.save(T["train_x"][:16].T, "dtd/keys_1shots.pt")  # a square
    torch.save(torch.eye(6)[torch.arange(16) % 6], "dtd/values_1shots.pt")
    torch.save(T["text"].T, "dtd/clip_weights.pt")
    Path("dtd/classnames.txt").write_text("\r\n".join(NAMES), "utf-8-sig")
    with pytest.raises(RapfError, match="keys_1shots, keys_20shots could each be train_x"):
        imported("dtd")
    assert_plain(imported("dtd/keys_20shots.pt"))
    cache = imported("dtd/keys_1shots.pt")
    assert np.array_equal(cache.train.features, A["train_x"][:16])
    assert cache.provenance.dataset == "dtd"


@pytest.mark.parametrize("form", ["npy", "subfolders", "npz", "pairs"])
def test_a_folder_of_files(form):
    for split in "train", "test":
        Path("set", split).mkdir(parents=True)
        if form == "npz":
            np.savez(f"set/cars_{split}_vitb16.npz", features=A[f"{split}_x"], labels=A[f"{split}_y"], classes=NAMES)
        elif form == "pairs":
            torch.save((T[f"{split}_x"], T[f"{split}_y"]), f"set/{split}_features.pt")
        else:
            for kind, name in ("x", "features"), ("y", "labels"):
                np.save(f"set/{split}{'_' if form == 'npy' else '/'}{name}.npy", A[f"{split}_{kind}"])
    np.savez("set/text.npz", A["text"])
    Path("set/names.json").write_text(json.dumps(NAMES))
    Path("set/._text.npy").write_text("junk")
    assert_plain(imported("set"))


@pytest.mark.parametrize(
    ("file", "lines"),
    [
        ("names.txt", [f"{label}\t{name}" for label, name in enumerate(NAMES)][::-1]),
        ("names.txt", ["name", *(f'"{name}"' for name in NAMES)]),
        ("classes.csv", ["name,id", *(f"{name},{label}" for label, name in enumerate(NAMES))]),
    ],
)
def test_names_in_a_folder_are_read_as_a_class_file(file, lines, caplog):
    caplog.set_level("INFO", "rapf")
    Path("set").mkdir()
    for name in T:
        np.save(f"set/{name}.npy", A[name])
    Path("set", file).write_text("\n".join(lines))
    Path("set/notes.xlsx").touch()
    assert_plain(imported("set"))
    assert "passed over: notes.xlsx" in caplog.text


def test_clip_retrievals_parts_are_joined_in_numeric_order():
    for folder in "img_emb", "text_emb":  # the second has a caption for each image, and is of no use
        Path("emb", folder).mkdir(parents=True)
        for number, part in enumerate(np.split(A["train_x"], 12)):
            np.save(f"emb/{folder}/{folder}_{number}.npy", part)
    np.save("emb/labels.npy", A["train_y"])
    np.savez("whole.npz", x=A["train_x"], y=A["train_y"])
    first = imported("emb", test_fraction=0.2)
    assert first.sha256 == imported("whole.npz", test_fraction=0.2).sha256
    np.save("emb/img_emb/img_emb_11.npy", A["train_x"][:10])
    assert imported("emb", test_fraction=0.2).path != first.path


def test_a_class_file_may_name_labels_with_gaps():
    Path("set").mkdir()
    np.savez("set/a.npz", **{name: A[name] for name in ORDER[:4]} | each("y", lambda y: 7 * y + 3))
    Path("set/names.txt").write_text("\n".join(f"{7 * label + 3} {name}" for label, name in enumerate(NAMES)))
    assert_plain(imported("set"), text=False)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def with_member(name, header, content=b""):
    """Save the plain .npz with one array replaced by this header and content."""
    np.savez("a.npz", **{key: array for key, array in A.items() if key != name})
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, header | {"fortran_order": False})
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr(f"{name}.npy", stream.getvalue() + content)
    return "a.npz"


def test_no_file_can_run_code():
    np.savez("a.npz", **A | {"names": np.array([Payload()] * 6)})
    torch.save(T | {"names": Payload()}, "a.pt")
    Path("a.pkl").write_bytes(pickle.dumps(Payload()))
    for file, message in ("a.npz", "runs no code"), ("a.pt", "runs no code"), ("a.pkl", "not a whole .npz"):
        with pytest.raises(RapfError, match=message):
            imported(file)
    assert not Path("ran").exists()


def test_no_file_can_claim_memory_that_it_does_not_hold():
    with pytest.raises(RapfError, match="declares 8,000,000,000 bytes"):
        imported(with_member("train_y", {"descr": "<i8", "shape": (10**9,)}))
    with pytest.raises(RapfError, match="more objects than it has bytes"):
        imported(with_member("names", {"descr": "|O", "shape": (6,)}, b"\x80\x02Nr\xff\xff\xff\x7f."))
    six = pickle.dumps(np.array([None] * 6), 2)
    with pytest.raises(RapfError, match="does not have the size that it declares"):
        imported(with_member("names", {"descr": "|O", "shape": (6,)}, six.replace(b"K\x06\x85", b"K\xff\x85")))
    for content in T["train_y"][:1].expand(10**9), [[0] * 10**4] * 10**5:
        torch.save(T | {"train_y": content}, "a.pt")
        with pytest.raises(RapfError, match="declares 8,000,000,000 bytes"):
            imported("a.pt")
    for zipped in True, False:
        torch.save(T | {"names": bytearray(1)}, "a.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(RapfError, match="asks for bytearray"):
            imported("a.pt")
    header = json.dumps({"train_x": {"dtype": "F32", "shape": [10**9, 512], "data_offsets": [0, 2048 * 10**9]}})
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    with pytest.raises(RapfError, match="Could not read"):
        imported("a.safetensors")


@reusing_the_folder
@given(st.data())
def test_a_damaged_npz_is_refused_or_reads_the_same(data):
    np.savez("a.npz", **A)
    content = bytearray(Path("a.npz").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    Path("a.npz").write_bytes(content)
    try:
        cache = imported("a.npz", keys={role: role for role in ORDER})
    except RapfError:
        return
    assert_plain(cache)


@reusing_the_folder
@given(st.data())
def test_any_arrays_come_back_from_the_cache_as_they_went_in(data):
    names = data.draw(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=2, max_size=6))
    width, bits = data.draw(st.integers(7, 12)), data.draw(st.sampled_from([16, 32]))
    codes = np.array(sorted(data.draw(st.sets(st.integers(0, 10**6), min_size=len(names), max_size=len(names)))))
    some_labels = st.lists(st.integers(0, len(names) - 1), min_size=1, max_size=5)

    def matrix(rows):
        finite = st.floats(width=bits, allow_nan=False, allow_infinity=False)
        drawn = data.draw(arrays(f"float{bits}", (rows, width), elements=finite))
        drawn[~drawn.any(axis=1), 0] = 1  # a row of zeros is refused
        return drawn

    labels = {"train": [*data.draw(some_labels), *range(len(names))], "test": data.draw(some_labels)}
    features, text = {split: matrix(len(rows)) for split, rows in labels.items()}, matrix(len(names))
    text[:, : len(names)] = np.diag(abs(text).max(axis=1))  # so that it tells the classes apart
    features = {"train": abs(features["train"]), "test": -abs(features["test"])}  # a copy would be left out
    content = {f"{split}_x": features[split] for split in labels} | {
        f"{split}_y": codes[labels[split]] for split in labels
    }
    np.savez("a.npz", **content, text=text, names=np.array(names, data.draw(st.sampled_from([str, object]))))
    cache = imported("a.npz", aligned=False)
    for name, split in ("train", cache.train), ("test", cache.test):
        assert (split.features.tobytes(), split.labels.tolist()) == (features[name].tobytes(), labels[name])
    assert (list(cache.train.names), cache.train.ids) == (names, tuple(map(str, codes)))
    assert np.array_equal(cache.train.text, text)


@pytest.mark.parametrize("scale", [1e-40, 1e30])
def test_rows_and_text_of_any_length_are_told_apart(scale):
    scaled = {role: (A[role].astype(float) * scale).astype("f4") for role in ("train_x", "test_x", "text")}
    cache = rapf.cache_from_arrays(**A | scaled, aligned=False)
    assert np.array_equal(cache.train.features, scaled["train_x"])
    assert np.array_equal(cache.train.text, scaled["text"])
