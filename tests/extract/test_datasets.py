"""The paper's five datasets, each as a miniature of its real layout."""

import hashlib
import json
import pickle
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import image_tree, labelled, save_image, shared
from huggingface_hub import constants, file_download
from PIL import Image
from scipy.io import savemat
from timm.data import ImageNetInfo

import rapf
from rapf import RapfError
from rapf.extract.datasets import BENCHMARKS, list_images
from rapf.extract.datasets.benchmarks import ARCHIVES
from rapf.extract.images import decode

TENCH, GOLDFISH, GOOSE, SWAN = "n01440764", "n01443537", "n01855672", "n01860187"  # ranks 0, 1, 99 and 100
PIXELS = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)


class Handler(SimpleHTTPRequestHandler):
    """Redirects, and serves ranges. It sends nothing past the byte `cut`, and then stalls until `released`."""

    cut = None
    released = None

    def do_GET(self):
        if "?" not in self.path:  # as CUB-200's host does
            self.send_response(302)
            self.send_header("Location", f"{self.path}?moved")
            return self.end_headers()
        file = Path(self.translate_path(self.path))
        if not file.is_file():
            return self.send_error(404)
        content, start = file.read_bytes(), int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start : self.cut])
        return self.released and self.released.wait(30)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Point every download at a folder served on this machine, and return a way to publish an archive there."""
    served = tmp_path / "served"
    served.mkdir()
    http = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served))
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    for dataset, real in ARCHIVES.items():
        url = f"http://127.0.0.1:{http.server_port}/{Path(real.url).name}"
        monkeypatch.setitem(ARCHIVES, dataset, replace(real, url=url))

    def publish(dataset, *extras):
        archive = ARCHIVES[dataset]
        file = served / Path(archive.url).name
        MAKERS[dataset](tmp_path / "upstream")
        with tarfile.open(file, "w:gz") as tar:
            tar.add(tmp_path / "upstream" / archive.folder, archive.folder)
            for member in extras:
                tar.addfile(member)
        md5 = hashlib.md5(file.read_bytes()).hexdigest()
        monkeypatch.setitem(ARCHIVES, dataset, replace(archive, md5=md5))
        return file

    yield publish
    http.shutdown()
    http.server_close()


def listed(dataset, root="data", split_file=None, class_file=None):
    files = {"split_files": [split_file] if split_file else [], "class_file": class_file}
    return list_images(dataset=dataset, root=Path(root), test_fraction=0.2, split_seed=0, **files)


def make_cifar(root):
    folder = root / "cifar-100-python"
    folder.mkdir(parents=True)
    contents = {
        "meta": {b"fine_label_names": [b"apple", b"aquarium_fish"], b"coarse_label_names": [b"fish"]},
        "train": {b"data": PIXELS[:4].reshape(4, -1), b"fine_labels": [1, 0, 0, 1], b"coarse_labels": [0] * 4},
        "test": {b"data": PIXELS[4:].reshape(2, -1), b"fine_labels": [1, 0], b"coarse_labels": [0] * 2},
    }
    for name, content in contents.items():  # the real files name NumPy 1's module
        (folder / name).write_bytes(pickle.dumps(content, protocol=2).replace(b"numpy._core", b"numpy.core"))


def make_cub(root):
    classes = ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
    folder = image_tree(root / "CUB_200_2011/images", dict.fromkeys(classes, 3), "jpg").parent
    tables = {
        "classes": classes,
        "images": [f"{name}/{n}.jpg" for name in classes for n in range(3)],
        "image_class_labels": [1, 1, 1, 2, 2, 2],
        "train_test_split": [0, 1, 1, 1, 1, 0],
    }
    for name, values in tables.items():
        (folder / f"{name}.txt").write_text("".join(f"{n} {value}\n" for n, value in enumerate(values, start=1)))


def make_imagenet_r(root):
    folder = image_tree(root / "imagenet-r", {GOLDFISH: 5, "n01484850": 5}, "jpg")
    (folder / "README.txt").write_text(
        f"ImageNet-R has renditions.\n\n{GOLDFISH} goldfish\nn01484850 great_white_shark\n"
    )


def make_imagenet(root, layout="sorted", wnids=(TENCH, GOLDFISH, GOOSE, SWAN)):
    home = root / "imagenet"
    folder = home / "ILSVRC/Data/CLS-LOC" if layout == "kaggle" else home
    image_tree(folder / "train", dict.fromkeys(wnids, 2), "JPEG")
    truth = {f"ILSVRC2012_val_{n:08}": wnid for n, wnid in enumerate([GOOSE, SWAN, TENCH, GOLDFISH], start=1)}
    for n, (image, wnid) in enumerate(truth.items()):
        save_image(folder / "val" / (wnid if layout == "sorted" else "") / f"{image}.JPEG", seed=n)
    if layout == "kaggle":
        lines = ["ImageId,PredictionString", *(f"{image},{wnid} 1 2 3 4 " for image, wnid in reversed(truth.items()))]
        (home / "LOC_val_solution.csv").write_text("\n".join(lines))
    elif layout.startswith("devkit"):
        devkit = home / "ILSVRC2012_devkit_t12"
        (devkit / "data").mkdir(parents=True)
        synsets = np.array([(1, SWAN), (2, GOLDFISH), (3, GOOSE), (4, TENCH)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat(devkit / "data/meta.mat", {"synsets": synsets[:, None]})
        (devkit / "data/ILSVRC2012_validation_ground_truth.txt").write_text("3\n1\n4\n2\n")
        if layout == "devkit archive":
            shutil.make_archive(devkit, "gztar", home, devkit.name)
            shutil.rmtree(devkit)


MAKERS = {
    "cifar100": make_cifar,
    "cub200": make_cub,
    "imagenet-r": make_imagenet_r,
    "imagenet100": partial(make_imagenet, wnids=(TENCH, GOLDFISH, GOOSE)),
    "imagenet1k": make_imagenet,
}


@pytest.mark.parametrize(
    ("dataset", "names", "train", "test"),
    [
        ("cifar100", ("apple", "aquarium_fish"), [1, 0, 0, 1], [1, 0]),
        ("cub200", ("Black_footed_Albatross", "Laysan_Albatross"), [0, 0, 1, 1], [0, 1]),
        ("imagenet-r", ("goldfish", "great_white_shark"), [0] * 4 + [1] * 4, [0, 1]),
        ("imagenet100", ("tench", "goldfish", "goose"), [0, 0, 1, 1, 2, 2], [0, 1, 2]),
        ("imagenet1k", ("tench", "goldfish", "goose", "black swan"), [0, 0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3]),
    ],
)
def test_each_dataset_extracts_and_runs_and_says_that_its_counts_differ(cli, tiny_clip, dataset, names, train, test):
    MAKERS[dataset](Path("data"))
    done = cli("extract", "--dataset", dataset, "--model", tiny_clip)
    cache = rapf.load_cache(dataset=dataset)
    assert (cache.train.names, cache.train.labels.tolist(), cache.test.labels.tolist()) == (names, train, test)
    assert cache.provenance.benchmark == dataset
    counts = f"it has {len(names)} classes, {len(train)} training and {len(test)} test images"
    assert counts in done.err
    done = cli("run", "--dataset", dataset, "--increment", 1, "--set", "epochs=1")
    assert done.code == 0
    assert counts in done.err


def test_the_names_in_imagenet_rs_readme_are_said_not_to_be_the_papers():
    make_imagenet_r(Path("data"))
    assert "--class-file" in listed("imagenet-r").caveats["names"]


def test_a_download_needs_no_flock(server, no_flock):
    server("cub200")
    assert len(listed("cub200", "data").train) == 4


@pytest.mark.parametrize("root", ["data", "data/cifar-100-python"])
def test_cifar_pixels_are_in_planes(root):
    make_cifar(Path("data"))
    assert np.array_equal(decode(listed("cifar100", root).test[1], False), PIXELS[5].transpose(1, 2, 0))


def test_cifar_as_folders_corrects_the_misspelt_crab():
    for split in "train", "test":
        image_tree(Path("data/cifar100", split), {"apple": 1, "cra": 1})
    assert listed("cifar100").names == ("apple", "crab")


def test_a_cifar_pickle_can_build_nothing_but_arrays():
    make_cifar(Path("data"))
    Path("data/cifar-100-python/meta").write_bytes(pickle.dumps(Path("x")))
    with pytest.raises(RapfError, match="asks for pathlib"):
        listed("cifar100")


@pytest.mark.parametrize(("fraction", "seed", "warned"), [(0.2, 0, False), (0.5, 0, True), (0.2, 1, True)])
def test_split_options_that_have_no_effect_get_a_warning(photos, caplog, fraction, seed, warned):
    options = {"split_files": (), "class_file": None, "test_fraction": fraction, "split_seed": seed}
    assert len(list_images(dataset="photos", root=Path(), **options).test) == 5
    assert ("have no effect" in caplog.text) == warned


def test_cub_follows_its_lists():
    make_cub(Path("data"))
    assert labelled(listed("cub200"), "test") == {
        "001.Black_footed_Albatross/0.jpg": "Black_footed_Albatross",
        "002.Laysan_Albatross/2.jpg": "Laysan_Albatross",
    }


def pack(folder, archive=None):
    """Replace a folder by a tar of its files, in no sorted order."""
    with tarfile.open(archive or folder.with_suffix(".tar"), "w") as tar:
        for path in sorted(folder.iterdir(), reverse=True):
            tar.add(path, path.name)
    shutil.rmtree(folder)


def lay_out_imagenet(layout):
    home = Path("data/imagenet")
    start = {"archives": "devkit archive", "class archives": "sorted", "half unpacked": "sorted", "as named": "devkit"}
    make_imagenet(Path("data"), "kaggle" if layout == "CLS-LOC devkit" else start.get(layout, layout))
    if layout in ("archives", "class archives", "half unpacked"):
        for wnid in (TENCH, GOOSE) if layout == "half unpacked" else (TENCH, GOLDFISH, GOOSE, SWAN):
            pack(home / "train" / wnid)
    if layout == "half unpacked":
        (home / "train" / TENCH).mkdir()
    for part in "train", "val":
        if layout == "archives":
            pack(home / part, home / f"ILSVRC2012_img_{part}.tar")
        elif layout == "as named":
            (home / part).rename(home / f"ILSVRC2012_img_{part}")
    if layout == "CLS-LOC devkit":
        (home / "LOC_val_solution.csv").unlink()
        (data := home / "ILSVRC/devkit/data").mkdir(parents=True)
        (data / "map_clsloc.txt").write_text(
            f"{SWAN} 1 swan\n{GOLDFISH} 2 goldfish\n{GOOSE} 3 goose\n{TENCH} 4 tench\n"
        )
        (data / "ILSVRC2015_clsloc_validation_ground_truth.txt").write_text("3\n1\n4\n2\n")


@pytest.mark.parametrize(
    ("layout", "roots"),
    [
        *((layout, []) for layout in ("devkit", "devkit archive", "archives", "class archives", "half unpacked")),
        ("as named", ["ILSVRC2012_img_train"]),
        *((layout, ["ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"]) for layout in ("kaggle", "CLS-LOC devkit")),
    ],
)
def test_every_layout_of_imagenet_gives_the_same_cache(tiny_clip, layout, roots):
    def extracted(root, cache_dir):
        path = rapf.extract_features("imagenet1k", root=root, model=tiny_clip, decoders=0, cache_dir=cache_dir)
        cache = rapf.load_cache(path)
        return cache.sha256, cache.provenance.test_images_sha256

    make_imagenet(Path("sorted"))
    lay_out_imagenet(layout)
    files = sorted(Path("data").rglob("*"))
    assert extracted("data", "cache") == extracted("sorted", "other")
    for root in ".", *roots:
        assert listed("imagenet1k", Path("data/imagenet", root)) == listed("imagenet1k")
    found = {Path(key).stem[-1]: name for key, name in labelled(listed("imagenet1k"), "test").items()}
    assert found == {"1": "goose", "2": "black swan", "3": "tench", "4": "goldfish"}
    assert sorted(Path("data").rglob("*")) == files  # it may be read-only, so nothing is unpacked


@pytest.mark.parametrize("part", ["train", "val"])
def test_an_imagenet_archive_that_is_cut_short_is_named(part):
    lay_out_imagenet("archives")
    archive = Path(f"data/imagenet/ILSVRC2012_img_{part}.tar")
    archive.write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(RapfError, match=rf"img_{part}\.tar is cut short"):
        listed("imagenet1k")


def test_a_devkit_without_the_labels_is_named():
    lay_out_imagenet("CLS-LOC devkit")
    Path("data/imagenet/ILSVRC/devkit/data/ILSVRC2015_clsloc_validation_ground_truth.txt").unlink()
    with pytest.raises(RapfError, match="devkit lacks their labels"):
        listed("imagenet1k")


def test_imagenet_without_validation_labels_is_refused():
    make_imagenet(Path("data"), "flat")
    with pytest.raises(RapfError, match="labels are missing"):
        listed("imagenet1k")


def make_classes(wnids):
    for wnid in wnids:
        for split in "train", "val":
            Path("data", split, wnid).mkdir(parents=True)
            Path("data", split, wnid, "0.JPEG").touch()


def test_imagenet100_is_the_first_hundred_ids():
    make_classes(ImageNetInfo().label_names()[:103])
    images = listed("imagenet100")
    assert (len(images.train), len(images.test), images.ids[0], images.ids[-1]) == (100, 100, TENCH, GOOSE)
    assert images.caveats.keys() == {"counts"}
    assert listed("imagenet100", class_file=shared("official/imagenet100_classes.txt")).names == images.names


def test_another_imagenet100_is_said_to_be_another():
    make_classes(ImageNetInfo().label_names()[::10])
    assert "90 are others" in listed("imagenet100").caveats["classes"]


def test_imagenet_r_is_the_papers_only_with_the_authors_split_and_names():
    split_file, class_file = shared("official/imgr_train_test_split.txt"), shared("official/imagenet_R_classes.txt")
    for line in split_file.read_text().splitlines():
        if "/" in line:
            Path("data/imagenet-r", line).parent.mkdir(parents=True, exist_ok=True)
            Path("data/imagenet-r", line).touch()
    images = listed("imagenet-r", split_file=split_file, class_file=class_file)
    assert (len(images.train), len(images.test), images.names[2], images.caveats) == (24_000, 6_000, "hammerhead", {})
    assert {"split", "names"} <= listed("imagenet-r").caveats.keys()


def test_a_named_dataset_stops_at_an_unreadable_image_unless_told_to_skip(tiny_clip):
    make_cub(Path("data"))
    Path("data/CUB_200_2011/images/001.Black_footed_Albatross/1.jpg").unlink()
    with pytest.raises(RapfError, match=r"Albatross/1\.jpg.*--skip-unreadable"):
        rapf.extract_features("cub200", model=tiny_clip)
    cache = rapf.load_cache(rapf.extract_features("cub200", model=tiny_clip, skip_unreadable=True))
    assert cache.train.labels.tolist() == [0, 1, 1]
    assert "unreadable" in cache.provenance.caveats


@pytest.mark.parametrize(("dataset", "images"), [("cifar100", 4), ("cub200", 4), ("imagenet-r", 8)])
def test_a_dataset_is_downloaded_once(server, dataset, images):
    published = server(dataset)
    assert len(listed(dataset).train) == images
    published.unlink()
    assert len(listed(dataset).train) == images


def test_a_download_with_the_wrong_checksum_is_not_kept(server):
    published = server("cub200")
    published.write_bytes(published.read_bytes()[:-1])
    with pytest.raises(RapfError, match="published MD5"):
        listed("cub200")
    assert not list(Path("data").glob("[!.]*"))


def test_a_failed_download_says_where_to_put_the_file_and_that_works(server):
    with pytest.raises(RapfError, match=r"404.*put CUB_200_2011\.tgz in data"):
        listed("cub200")
    server("cub200").rename("data/CUB_200_2011.tgz")
    assert len(listed("cub200").test) == 2


@pytest.mark.parametrize("stalls", [False, True])
def test_a_cut_or_stalled_download_stops_and_the_next_run_resumes_it(server, monkeypatch, stalls):
    published = server("cub200")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))  # between its retries
    with monkeypatch.context() as patch:
        patch.setattr(Handler, "cut", 500)
        if stalls:
            patch.setattr(Handler, "released", threading.Event())
            patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
        start = time.monotonic()
        with pytest.raises(RapfError, match=r"Could not download.*resumes from CUB_200_2011\.tgz\.part"):
            listed("cub200")
        assert time.monotonic() - start < 30
    published.write_bytes(bytes(500) + published.read_bytes()[500:])  # so that only resuming gives the right MD5
    assert len(listed("cub200").train) == 4


def test_wrong_leftovers_of_a_killed_download_are_not_used(server):
    server("cub200")
    Path("data/.unpacking-CUB_200_2011/CUB_200_2011/stale").mkdir(parents=True)
    Path("data/CUB_200_2011.tgz.part").write_bytes(b"x" * 300)
    with pytest.raises(RapfError, match=r"published MD5\. Try again"):
        listed("cub200")
    assert len(listed("cub200").train) == 4
    assert not list(Path("data").rglob("stale"))


def test_two_commands_download_once(server, caplog):
    server("cub200")
    caplog.set_level("INFO", "rapf")
    with ThreadPoolExecutor(2) as pool:
        assert [len(images.train) for images in pool.map(listed, ["cub200"] * 2)] == [4, 4]
    assert caplog.text.count("Downloading") == 1


@pytest.mark.parametrize("kind", ["up", "link", "hard link"])
def test_an_archive_cannot_write_outside_its_folder(server, kind):
    member = tarfile.TarInfo("../../escaped" if kind == "up" else "CUB_200_2011/escaped")
    if kind != "up":
        member.type, member.linkname = tarfile.SYMTYPE if kind == "link" else tarfile.LNKTYPE, "../../../served"
    server("cub200", member)
    with pytest.raises(RapfError, match="Could not unpack"):
        listed("cub200")
    assert not list(Path().rglob("escaped"))
    assert not Path("data/CUB_200_2011").exists()


@pytest.mark.parametrize(("folder", "named"), [("data/cifar100/cifar100", True), ("data/CIFAR-100/data", False)])
def test_cifar_as_parquet(folder, named):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path(folder).mkdir(parents=True)
    names = {"huggingface": json.dumps({"info": {"features": {"fine_label": {"names": ["apple", "cra"]}}}})}
    pictures = []
    for pixels in PIXELS:
        Image.fromarray(pixels.transpose(1, 2, 0)).save("x.png")
        pictures.append({"bytes": Path("x.png").read_bytes(), "path": None})
    for file, rows in ("train-00001-of-00002", [2, 3]), ("train-00000-of-00002", [0, 1]), ("test-00000", [4, 5]):
        columns = {"img": [pictures[row] for row in rows], "fine_label": [1, 0], "coarse_label": [0, 0]}
        parquet.write_table(arrow.table(columns, metadata=names if named else None), f"{folder}/{file}.parquet")
    images = BENCHMARKS["cifar100"].read(Path("data"), False)
    assert [images.names[item.label] for item in images.test] == ["crab" if named else "aquarium_fish", "apple"]
    assert named or (len(images.names), images.names[26], images.names[99]) == (100, "crab", "worm")
    found = [decode(item, False) for item in (*images.train, *images.test)]
    assert np.array_equal(found, PIXELS.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("split", [True, False])
def test_a_folder_copy_of_cub_is_said_to_have_another_split(split):
    classes = dict.fromkeys(["001.Black_footed_Albatross", "002.Laysan_Albatross"], 2)
    for side in ("train", "test") if split else ("images",):
        image_tree(Path("data/CUB-200", side), classes)
    images = listed("cub200")
    assert (images.names, len(images.test)) == (("Black_footed_Albatross", "Laysan_Albatross"), 4 if split else 2)
    assert "9,430" in images.caveats["split"]
    make_cub(Path("official"))
    assert "split" not in listed("cub200", "official").caveats


@pytest.mark.parametrize(("folder", "test"), [("imagenet-r", "test"), ("ImageNet_R/imagenet-r", "val")])
def test_imagenet_r_that_is_split_already_is_said_to_have_another_split(folder, test):
    image_tree(Path("data", folder, "train"), {GOLDFISH: 2, GOOSE: 2})
    image_tree(Path("data", folder, test), {GOOSE: 1})
    images = listed("imagenet-r")
    assert labelled(images, "test") == {f"{GOOSE}/0.png": "goose"}
    assert "not the authors'" in images.caveats["split"]


def test_the_whole_of_imagenet_comes_before_a_folder_of_some_hundred():
    make_imagenet(Path("data"), wnids=(TENCH, GOLDFISH, GOOSE))
    for side in "train", "val":
        image_tree(Path("data/ImageNet-100", side), {SWAN: 1, "n02086240": 1})
    assert listed("imagenet100").names == ("tench", "goldfish", "goose")
    shutil.rmtree("data/imagenet")
    assert "2 are others" in listed("imagenet100").caveats["classes"]
