"""Time extraction against open_clip's stock loop, the bare encoder and the release, and take its peak memory.

Speed uses ViT-B/16 with random weights (int8.py has the real ones), on JPEG files of ImageNet's usual size. Memory uses
a tiny model with wide features, which would show if they were held. Beside the release, the whole command is timed,
with ViT-B/16 and with a tiny model that leaves only the decoding. Layers are timed from files to shards, in turn with
plain features. Fails if an aim that applies to this device is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from commands import measure
from PIL import Image
from release import REPOSITORY, prepare, unpack_release
from safetensors.torch import save_file
from sets import positive
from torch.nn.functional import cosine_similarity

from rapf.devices import has_bfloat16, pick_device
from rapf.extract.encode import LEAST_COSINE, Encoder
from rapf.extract.images import Item
from rapf.extract.options import PLAIN, EncoderOptions, Wanted
from rapf.extract.pipeline import Shards, image_states, samples

LEAST_SPEED_UPS = {"float32": 1.1, "VNNI": 2.8, "bfloat16": 3.5}  # in float32, and by default with those instructions
LEAST_SHARE = 0.85  # of the bare encoder's rate, on a GPU
MOST_TIMES = 1.05  # as long as release 0.2 takes
MOST_TIMES_WITH_LAYERS = 1.05
MOST_GROWTH = 0.1  # of memory, as a share of the added features' size

PARTS = "memory", "speed", "layers", "release"
LAYERS = Wanted(("cls10", "cls12", "mean8", "mean11"))
MOST_FILES = 16_384
WIDE = 8192
TINY = {
    "embed_dim": WIDE,
    "vision_cfg": {"image_size": 8, "layers": 1, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 2, "layers": 1},
}
DECODING_ONLY = TINY | {"embed_dim": 32, "vision_cfg": {"image_size": 224, "layers": 1, "width": 64, "patch_size": 32}}


def save_model(folder: Path, config: dict) -> str:
    folder.mkdir()
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


def save_photo(path: Path, seed: int, size: tuple[int, int]) -> str:
    """Save smooth shapes with grain: at 500 x 375, about as many bytes as an image of ImageNet."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(size)
    pixels = np.asarray(shapes) + random.normal(scale=16, size=(*size[::-1], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return str(path)


def timed(function, count: int):
    """Return the images a second, and the result."""
    start = time.perf_counter()
    result = function()
    return count / (time.perf_counter() - start), result


def speed(scratch: Path, device: torch.device, count: int, rounds: int) -> bool:
    location = save_model(scratch / "vit", open_clip.get_model_config("ViT-B-16-quickgelu"))
    files = [save_photo(scratch / f"photos/{n}.jpg", n, (500, 375)) for n in range(min(count, 256))]
    items = [Item(str(n), 0, files[n % len(files)]) for n in range(count)]
    encoder = Encoder(EncoderOptions(location, device=str(device)), upright=False)
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{location}", device=device)
    model.eval()
    few = items[:1024]  # the stock loop is too slow on a GPU to be given them all
    batch = torch.stack([transform(Image.open(item.source)) for item in items[: encoder.batch_size]]).to(device)
    whole, half = -(-count // len(batch)), encoder.precision
    weights = encoder.image.weights  # loading is not timed
    ready, _ = timed(lambda: encoder.choose_precision(samples(items)), 1)
    chosen = encoder.precision

    @torch.no_grad()
    def stock():
        """As in open_clip's README: open, transform and encode in float32, here 32 images at a time."""
        parts = [few[start : start + 32] for start in range(0, len(few), 32)]
        stacks = (torch.stack([transform(Image.open(item.source)) for item in part]) for part in parts)
        return torch.cat([model.encode_image(images.to(device)).cpu() for images in stacks])

    def bare():
        """The encoder alone in our precision and batch size, on a batch that is on the GPU already."""
        with torch.no_grad(), torch.autocast(device.type, getattr(torch, chosen), enabled=chosen != "float32"):
            return [encoder.image.encode(batch) for _ in range(whole)][-1].cpu()

    def ours(precision: str):
        """From files to synced shards."""
        shards = Shards(Path(tempfile.mkdtemp(dir=scratch)), "", image_states(items), bool)
        encoder.precision = precision
        shards.add_batches(0, encoder.encode(items))
        return shards

    ways = {precision: (partial(ours, precision), count) for precision in ("float32", half) if precision != chosen}
    ways[chosen] = partial(ours, chosen), count  # next to the stock loop, since a machine's speed drifts
    ways |= {"stock": (stock, len(few))} | ({"bare": (bare, whole * len(batch))} if weights[0].is_cuda else {})
    with torch.no_grad():
        model.encode_image(batch[: 32 if device.type == "cuda" else 1])  # warms up
    found = [{name: timed(*ways[name]) for name in list(ways)[:: (-1) ** n]} for n in range(rounds)]
    rates = {name: np.array([each[name][0] for each in found]) for name in ways}

    print(f"ViT-B/16 on {describe(device)}: {count:,} images, the median of {rounds} rounds")
    print(f"auto chose {chosen}, in {1 / ready:.1f} s. The stock loop: {np.median(rates['stock']):,.2f} images/s")
    passed = True
    for precision in dict.fromkeys([chosen, half, "float32"]):
        ratios, shards = rates[precision] / rates["stock"], found[-1][precision][1]
        cosine = least_cosine(np.concatenate([*shards.rows(0, len(few))]), found[-1]["stock"][1])
        aim = least_speed_up(device, precision == chosen, precision)
        print(
            f"{precision}: {np.median(rates[precision]):,.2f} images/s, {np.median(ratios):.2f} times the stock loop "
            f"({ratios.min():.2f} to {ratios.max():.2f}; the aim is {aim or 'for other devices'}), cosine {cosine:.6f}"
        )
        passed &= cosine >= LEAST_COSINE and np.median(ratios) >= aim
    if "bare" in ways:
        print(f"{chosen} / bare: {(share := np.median(rates[chosen] / rates['bare'])):.2f}")
        passed &= share >= LEAST_SHARE
    return passed


def least_speed_up(device: torch.device, is_default: bool, precision: str) -> float:
    if device.type == "cpu" and is_default and (has_bfloat16(device) or has_vnni()):
        return LEAST_SPEED_UPS["bfloat16" if has_bfloat16(device) else "VNNI"]
    return LEAST_SPEED_UPS["float32"] if device.type == "cpu" and precision == "float32" else 0


def has_vnni() -> bool:
    return any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("_vnni"))


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        return str(device)
    extras = ["VNNI"] * has_vnni() + ["BF16"] * has_bfloat16(device)
    instructions = ", ".join([torch.backends.cpu.get_cpu_capability(), *extras])
    return f"{torch.cpu.get_capabilities()['cpu_name']} ({instructions}), {torch.get_num_threads()} threads"


def layers(scratch: Path, device: torch.device, count: int, rounds: int) -> bool:
    """Time short turns with and without four layers. Each pair reverses their order, and the median ratio counts."""
    location = save_model(scratch / "vit with layers", open_clip.get_model_config("ViT-B-16-quickgelu"))
    encoder = Encoder(EncoderOptions(location, device=str(device)), upright=False)
    count = max(1, count // 4)
    files = [save_photo(scratch / f"photos/{n}.jpg", n, (500, 375)) for n in range(min(count, 256))]
    items = [Item(str(n), 0, files[n % len(files)]) for n in range(count)]

    def rate(wanted: Wanted) -> float:
        shards = Shards(Path(tempfile.mkdtemp(dir=scratch)), "", image_states(items), bool)
        return timed(lambda: shards.add_batches(0, encoder.encode(items, wanted)), count)[0]

    encoder.choose_precision(samples(items), LAYERS.layers)
    rate(LAYERS)  # warms up
    pairs = [{wanted: rate(wanted) for wanted in (PLAIN, LAYERS)[:: (-1) ** n]} for n in range(4 * rounds)]
    ratios = [pair[PLAIN] / pair[LAYERS] for pair in pairs]
    print(f"ViT-B/16 on {device} in {encoder.precision}: {len(pairs)} pairs of turns of {count:,} images")
    print(f"time with layers / without: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")
    return statistics.median(ratios) <= MOST_TIMES_WITH_LAYERS


def least_cosine(features: np.ndarray, exact: torch.Tensor) -> float:
    return cosine_similarity(torch.from_numpy(features).float(), exact).min().item()


def memory(scratch: Path, device: torch.device, sizes: list[int]) -> bool:
    """Run the whole command at each size: afresh, and then with a new template, which reuses the features."""
    location, peaks, stored = save_model(scratch / "tiny", TINY), [], []
    for size in sizes:
        folder, caches = scratch / f"set-{size}", scratch / f"caches-{size}"
        for n in range(size):
            save_photo(folder / f"class {n % 10}/{n}.jpg", n, (8, 8))
        command = "-m", "rapf", "extract", "--dataset", folder, "--model", location, "--cache-dir", caches
        runs = [measure(*command, "--device", device, "--template", template) for template in ("a {}", "the {}")]
        peaks.append([peak for _, peak in runs])
        stored.append(Path(runs[0][0].strip()).stat().st_size / 1e9)
        print(f"{size:,} images, {stored[-1]:.2f} GB of features: peak {runs[0][1]:.2f} GB, {runs[1][1]:.2f} reusing")
    growth = np.subtract(peaks[1], peaks[0]).max() / (stored[1] - stored[0])
    print(f"memory grew by {growth:.0%} of the added features")
    return growth <= MOST_GROWTH


def beside_release(scratch: Path, device: torch.device, count: int, rounds: int) -> bool:
    """Time `rapf extract` from either source. Each round reverses their order, and the median ratio counts."""
    sources, passed = {"tree": REPOSITORY / "src", "release": unpack_release(scratch)}, True
    for source in sources.values():
        prepare(source)
    cases = ("ViT-B-16", open_clip.get_model_config("ViT-B-16-quickgelu"), 4), ("decoding", DECODING_ONLY, 64)
    for name, config, times in cases:
        location, folder = save_model(scratch / name, config), scratch / f"{name} photos"
        images = min(times * count, MOST_FILES)
        for n in range(images):
            save_photo(folder / f"class {n % 2}/{n}.jpg", n, (500, 375))
        command = "-m", "rapf", "extract", "--dataset", folder, "--model", location, "--device", device
        seconds = {side: [] for side in sources}
        for number in range(rounds):
            for side in reversed(sources) if number % 2 else sources:
                start = time.perf_counter()
                measure(*command, "--cache-dir", tempfile.mkdtemp(dir=scratch), source=sources[side])
                seconds[side].append(time.perf_counter() - start)
        ratios = np.divide(seconds["tree"], seconds["release"])
        print(
            f"{name}, {images:,} images: {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times the "
            f"release's time, {np.median(seconds['tree']):.1f} s / {np.median(seconds['release']):.1f} s"
        )
        passed &= np.median(ratios) <= MOST_TIMES
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--images", type=int, help="to time (default: 32 on a CPU, else 65,536)")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--sizes", type=int, nargs=2, default=[2000, 20_000], help="images, for memory")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    device, passed = pick_device(args.device), True
    count = args.images or (32 if device.type == "cpu" else 65_536)
    with tempfile.TemporaryDirectory() as scratch:
        if "memory" in args.only:  # first: a child's peak starts from what its parent holds
            passed &= memory(Path(scratch), device, args.sizes)
        if "release" in args.only:
            passed &= beside_release(Path(scratch), device, count, args.rounds)
        if "layers" in args.only:
            passed &= layers(Path(scratch), device, count, args.rounds)
        if "speed" in args.only:
            passed &= speed(Path(scratch), device, count, args.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
