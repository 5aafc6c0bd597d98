"""Measure the default model in 8 bits, with its real weights. Only `rivals` needs an idle machine.

agreement  Cosines to float32, and zero-shot accuracy, on the test images of cifar100-sample and on --photos
rivals     The speed and cosine of onnxruntime's and OpenVINO's 8 bits beside ours (pip install openvino nncf)
"""

import argparse
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from extraction import describe
from PIL import Image
from sets import SHARED, positive
from torch.nn.functional import cosine_similarity

from rapf.extract.encode import LEAST_COSINE, Encoder
from rapf.extract.images import Item
from rapf.extract.options import EncoderOptions, Wanted
from rapf.extract.pipeline import join
from rapf.extract.quick import encode_quickly

MOST_MOVE = 0.3  # of zero-shot accuracy, in points
LAYERS = "cls6", "cls8", "cls10", "cls12", "mean8", "mean11"
TIMED_IMAGES = 16


def encoded(encoder: Encoder, precision: str, files: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the features and the layers."""
    encoder.precision = precision
    shard = join(list(encoder.encode([Item(file.name, 0, str(file)) for file in files], Wanted(LAYERS))))
    return torch.tensor(shard.features).float(), torch.tensor(shard.layers)


def agreement(encoder: Encoder, sets: dict[str, list[Path]], _args) -> bool:
    passed = True
    for name, files in sets.items():
        exact, rounded = (encoded(encoder, precision, files) for precision in ("float32", "int8"))
        of_features, of_layers = (cosine_similarity(a, b, dim=-1) for a, b in zip(exact, rounded, strict=True))
        print(
            f"{name}, {len(files):,} images: the cosine is {of_features.mean():.5f} on average and at least "
            f"{of_features.min():.5f}; that of six layers is at least {of_layers.min():.5f}",
            flush=True,
        )
        passed &= bool(of_features.min() >= LEAST_COSINE)
        if name == "CIFAR-100":
            classes, labels = np.unique([file.parent.name.replace("_", " ") for file in files], return_inverse=True)
            text = encoder.encode_names(tuple(map(str, classes)))
            answers = [(features.numpy() @ text.T).argmax(axis=1) for features, _ in (exact, rounded)]
            before, after = (100 * np.mean(each == labels) for each in answers)
            changed = np.sum(answers[0] != answers[1])
            print(f"Zero-shot: {before:.1f} in float32 and {after:.1f} in int8; {changed} answers differ", flush=True)
            passed &= round(abs(after - before), 6) <= MOST_MOVE
    return passed


def rivals(encoder: Encoder, sets: dict[str, list[Path]], args) -> bool:
    """Each encodes the same tensors. OpenVINO is calibrated on other real images, which favours it."""
    files = [file for each in sets.values() for file in each[:: max(1, len(each) // TIMED_IMAGES)][:TIMED_IMAGES]]
    images = torch.stack([encoder.image.transform(Image.open(file).convert("RGB")) for file in files])
    examples, images = images[::2], images[1::2]
    with tempfile.TemporaryDirectory() as scratch:
        exported = Path(scratch, "model.onnx")
        torch.onnx.export(encoder.image.module, (images[:1],), exported, input_names=["x"], verbose=False)
        ways = {f"rapf, {name}": partial(ours, encoder, name) for name in ("float32", "int8")}
        ways |= {"onnxruntime, int8": in_onnxruntime(exported), "OpenVINO, int8": in_openvino(exported, examples)}
    features, seconds = {name: way(images) for name, way in ways.items()}, {name: [] for name in ways}
    for _ in range(args.rounds):
        for name, way in ways.items():
            start = time.perf_counter()
            way(images)
            seconds[name].append(time.perf_counter() - start)
    rates = {name: len(images) / np.median(each) for name, each in seconds.items()}
    cosines = {name: cosine_similarity(each, features["rapf, float32"]).min() for name, each in features.items()}
    print(f"{describe(encoder.device)}: {len(images)} images, the median of {args.rounds} rounds")
    for name in ways:
        print(f"{name}: {rates[name]:.2f} images/s, least cosine {cosines[name]:.4f}")
    return max((name for name in ways if cosines[name] >= LEAST_COSINE), key=rates.get) == "rapf, int8"


def ours(encoder: Encoder, precision: str, images: torch.Tensor) -> torch.Tensor:
    return encode_quickly(encoder.image, precision, (), images)[0]


def in_onnxruntime(exported: Path):
    """Dynamic quantisation, as its guide advises for transformers, with the narrower weights that AVX2 needs."""
    import onnxruntime
    from extraction import has_vnni
    from onnxruntime.quantization import quantize_dynamic

    rounded = exported.with_name("rounded.onnx")
    quantize_dynamic(exported, rounded, ["MatMul", "Gemm"], per_channel=True, reduce_range=not has_vnni())
    session = onnxruntime.InferenceSession(rounded)
    return lambda images: torch.cat([torch.tensor(session.run(None, {"x": x.numpy()})[0]) for x in images.split(1)])


def in_openvino(exported: Path, examples: torch.Tensor):
    """NNCF's recipe for transformers, which includes SmoothQuant, with a stream of images for each core."""
    import nncf
    import openvino

    core, given = openvino.Core(), nncf.Dataset([x.numpy() for x in examples.split(1)])
    model = nncf.quantize(core.read_model(exported), given, model_type=nncf.ModelType.TRANSFORMER)
    queue, found = openvino.AsyncInferQueue(core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})), {}
    queue.set_callback(lambda request, number: found.update({number: request.get_output_tensor().data.copy()}))

    def encode(images: torch.Tensor) -> torch.Tensor:
        for number, x in enumerate(images.split(1)):
            queue.start_async(x.numpy(), number)
        queue.wait_all()
        return torch.tensor(np.concatenate([found[number] for number in range(len(images))]))

    return encode


def main() -> None:
    parts = {part.__name__: part for part in (agreement, rivals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["agreement"])
    parser.add_argument("--photos", type=Path, help="a folder of images, such as scikit-image's data")
    parser.add_argument("--images", type=positive, default=1000, help="of CIFAR-100")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder that holds data/")
    args = parser.parse_args()
    if not (archive := args.shared / "data/cifar100-sample.tar.gz").exists():
        sys.exit(f"Nothing was measured, for want of {archive}. Name its folder with --shared.")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
        files = sorted(Path(scratch).glob("*/test/*/*.png"))
        sets = {"Photos": sorted(args.photos.glob("*.[jp][pn]g"))} if args.photos else {}
        sets["CIFAR-100"] = files[:: max(1, len(files) // args.images)]
        encoder = Encoder(EncoderOptions(device="cpu", precision="int8"))
        passed = [parts[name](encoder, sets, args) for name in args.parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
