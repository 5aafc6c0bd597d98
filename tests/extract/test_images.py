"""Image files in every ordinary form, and files that change."""

import io
import os
import shutil
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import save_image
from PIL import Image
from safetensors.torch import load_file, save_file

import rapf
from rapf import RapfError
from rapf.cache.sources import image_files
from rapf.extract.images import Item, as_item, decode

SHADES = np.arange(256).reshape(16, 16)


def read(path, upright=True):
    return decode(Item("x", 0, str(path)), upright)


@pytest.mark.parametrize(
    ("name", "kind", "mode"),
    [
        *(("x.PNG", "PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA")),
        *(("x.Jpg", "JPEG", mode) for mode in ("RGB", "CMYK", "L")),
        *(("x.tif", "TIFF", mode) for mode in ("RGB", "CMYK", "P", "YCbCr", "LAB")),
        ("x.JPEG", "PNG", "RGB"),
        ("x.WebP", "WEBP", "RGBA"),
        ("x.BMP", "BMP", "RGB"),
        ("x.gif", "GIF", "P"),
    ],
)
def test_every_format_and_mode_is_found_and_keeps_its_colour(tmp_path, name, kind, mode):
    if mode == "YCbCr":
        pytest.importorskip("PIL", minversion="13")  # earlier ones take such a TIFF to be cut short
    Image.new("RGB", (24, 16), (204, 102, 51)).convert(mode).save(tmp_path / name, kind)
    ((_, path),) = image_files(tmp_path)
    expected = (127,) * 3 if mode in ("L", "LA") else (204, 102, 51)
    assert read(path).mode == "RGB"
    assert np.allclose(read(path), expected, atol=4)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x.png", (SHADES * 257).astype("<u2")),
        ("x.tif", (SHADES * 257).astype(">u2")),
        ("x.tif", (SHADES * 257).astype("i4")),
        ("x.pgm", (SHADES * 257).astype("i4")),
        ("x.tif", (SHADES / 255).astype("f4")),
    ],
)
def test_deep_greys_keep_their_shades(name, values):
    Image.fromarray(values).save(name)
    assert np.array_equal(read(name).convert("L"), SHADES)


@pytest.mark.parametrize(("bits", "name"), [(8, "x.png"), (10, "x.png"), (12, "x.png"), (12, "x.tif")])
def test_greys_that_fill_only_their_low_bits_are_not_black(bits, name):
    Image.fromarray((SHADES << (bits - 8)).astype("<u2")).save(name)
    assert np.array_equal(read(name).convert("L"), SHADES)


def test_a_dim_grey_image_is_not_brightened():
    Image.fromarray((SHADES // 8 * 257).astype("<u2")).save("x.png")
    assert np.array_equal(read("x.png").convert("L"), SHADES // 8)


@pytest.mark.parametrize(("white", "warned"), [(1023, True), (16_383, True), (65_535, False)])
def test_greys_that_fill_only_their_low_bits_get_one_warning(cli, photos, tiny_clip, white, warned):
    for name in "deep", "deeper":
        Image.fromarray((SHADES * white // 255).astype("<u2")).save(photos / f"train/ant/{name}.png")
    done = cli("extract", "--dataset", photos, "--model", tiny_clip, "--decoders", 0)
    learned = cli("learn", "model.h5", photos, "--model", tiny_clip, "--decoders", 0)
    assert [(each.code, each.err.count("16-bit")) for each in (done, learned)] == [(0, warned)] * 2


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def save_deep_colour(values):
    """Pillow cannot write a PNG of 16 bits a colour."""
    header = struct.pack(">IIBBBBB", 16, 16, 16, 2 if values.shape[2] == 3 else 6, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    Path("x.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    return "x.png"


def test_deep_colour_is_refused_only_where_it_would_look_black():
    assert np.array_equal(read(save_deep_colour(np.dstack([SHADES * 257] * 3))).convert("L"), SHADES)
    ink = np.dstack([SHADES * 0] * 3 + [SHADES * 257])
    assert np.array_equal(read(save_deep_colour(ink)).convert("L"), 255 - SHADES)
    with pytest.raises(ValueError, match="uses only the low ones"):
        read(save_deep_colour(np.dstack([SHADES * 16] * 3)))


INK = SHADES % 3 == 0


def drawing(mode, shade=0):
    """Return a drawing whose clear pixels are dark, with the options that save its transparency."""
    if mode in ("RGBA", "LA"):
        image = Image.new(mode[:-1], (16, 16), (shade,) * (len(mode) - 1))
        image.putalpha(Image.fromarray(INK))
        return image, {}
    if mode == "I;16":
        return Image.fromarray(np.where(INK, shade * 257, 1).astype("<u2")), {"transparency": 1}
    image = Image.fromarray(np.where(INK, shade, 1).astype(np.uint8)).convert(mode)
    return image, {"transparency": (1, 1, 1) if mode == "RGB" else 1}


@pytest.mark.parametrize(("shade", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("x.png", mode) for mode in ("RGBA", "LA", "P", "L", "RGB", "I;16")),
        *(("x.tif", "RGBA"), ("x.tif", "LA"), ("x.webp", "RGBA"), ("x.gif", "P")),
    ],
)
def test_a_drawing_on_a_clear_background_stays_visible(name, mode, shade, background):
    image, options = drawing(mode, shade)
    image.save(name, lossless=True, **options)
    expected = np.dstack([np.where(INK, shade, background)] * 3)
    assert np.array_equal(read(name), expected)
    in_memory = Image.open(io.BytesIO(Path(name).read_bytes()))
    assert np.array_equal(decode(as_item(in_memory, "x"), True), expected)


def test_an_alpha_channel_that_was_left_at_zero_hides_nothing():
    Image.new("RGBA", (8, 8), (204, 102, 51, 0)).save("x.png")
    assert np.allclose(read("x.png"), (204, 102, 51))


@pytest.mark.parametrize(("kind", "start"), [(b"iCCP", b"p\0\0"), (b"zTXt", b"k\0\0"), (b"iTXt", b"k\0\1\0\0\0")])
def test_a_large_profile_or_text_does_not_lose_a_png(kind, start):
    clean = save_image(Path("clean.png")).read_bytes()
    Path("x.png").write_bytes(clean[:33] + chunk(kind, start + zlib.compress(b"x" * 3_000_000)) + clean[33:])
    assert np.array_equal(read("x.png"), read("clean.png"))


def test_greys_of_no_known_range_are_refused():
    Image.fromarray(SHADES.astype("f4") * 1000).save("x.tif")
    with pytest.raises(ValueError, match="white is not known"):
        read("x.tif")


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.webp"])
def test_exif_rotation_is_applied_only_when_asked(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(Path(name), size=(40, 20), exif=exif)
    assert np.array_equal(read(name), np.rot90(read(name, upright=False), -1))


@pytest.mark.parametrize("name", ["x.jpg", "x.png"])
def test_a_broken_exif_block_does_not_lose_the_image(name):
    clean = np.asarray(read(save_image(Path(name))))
    assert np.array_equal(read(save_image(Path(name), exif=b"Exif\0\0nonsense")), clean)


@pytest.mark.parametrize(
    ("size", "message"), [((16_000, 16_000), "250,?000,?000"), ((90_000, 90_000), "250,?000,?000"), ((1, 1001), "Crop")]
)
def test_an_image_past_a_limit_is_refused_from_its_header(size, message):
    content = save_image(Path("x.png")).read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    Path("x.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises((RapfError, Image.DecompressionBombError), match=message):
        read("x.png")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_refused_and_not_waited_for():
    os.mkfifo("x.png")
    with pytest.raises(ValueError, match="not a plain file"):
        read("x.png")


def in_disguise(path, write):
    """Replace a file's contents, and keep its size and its modification time."""
    before = path.stat()
    time.sleep(0.02)  # longer than a tick of the file system's clock
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of change")
@pytest.mark.parametrize("out", [None, "mine.h5"])
def test_a_change_that_keeps_size_and_time_is_noticed(photos, tiny_clip, out):
    def features():
        path = rapf.extract_features(photos, model="model", out=out, decoders=0, device="cpu")
        return rapf.load_cache(path).train.features

    weights = Path(shutil.copytree(tiny_clip, "model"), "open_clip_model.safetensors")
    first, second = (save_image(photos / f"train/ant/00{n}.bmp", seed=n) for n in range(2))
    before = features()  # 0.png comes first
    in_disguise(first, lambda: first.write_bytes(second.read_bytes()))
    after = features()
    assert np.allclose(after[1], before[2], atol=1e-5)
    assert not np.allclose(after[1], before[1], atol=1e-3)

    state = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    in_disguise(weights, lambda: save_file(state | {"visual.proj": 2 * state["visual.proj"]}, weights))
    assert np.allclose(features(), 2 * after, atol=1e-5)
