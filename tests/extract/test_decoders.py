"""The processes that decode images: with little shared memory, under any start method, and when their parent ends."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import rapf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="decoders are processes only on Linux")

# Reads batches of 77 MB as for a GPU, but leaves them on the CPU.
AS_FOR_CUDA = """
import numpy as np, torch
from rapf.extract import read
from rapf.extract.images import Item

torch.cuda.Stream, read._upload = id, lambda _, batch: batch
items = [Item(str(n), 0, np.full((1, 1, 3), n % 256, np.uint8)) for n in range(3 * 128)]
batches = read.ImageBatches(items, lambda image: torch.full((3, 224, 224), image.getpixel((0, 0))[0] / 1), False, 128)
found = [images for images, _ in read.read_ahead(batches, torch.device("cuda"), 2, False)]
assert torch.cat([images[:, -1, -1, -1] for images in found]).tolist() == [n % 256 for n in range(3 * 128)]
print(found[0].is_shared() or found[0].is_pinned())
"""

# As users write one: with no test of __name__.
SCRIPT = """
import multiprocessing, sys, rapf

multiprocessing.set_start_method(sys.argv[1], force=True)
print(rapf.extract_features(sys.argv[2], model=sys.argv[3], batch_size=4, decoders=2, device="cpu"))
"""

# The encoder stalls, while each decoder holds a batch that is too large for its pipe.
STALLED = """
import signal, time, torch
from rapf.cli import main
from rapf.extract.encoders import clip

def stall(_, images, **__):
    if len(images) == 1:  # the trial before any decoder starts
        return torch.ones(1, 32)
    print("encoding", flush=True)
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
clip.open_clip.CLIP.encode_image = stall
main()
"""


@contextmanager
def started(*words):
    """Run a command in a group of its own, all of which is ended afterwards."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def printed(*words):
    with started(*words) as process:
        out, err = process.communicate(timeout=180)
    assert (process.returncode, "Traceback" in err) == (0, False), err
    return out.strip()


@pytest.mark.parametrize(("mount", "shares"), [("size=64m", False), ("ro", False), ("size=1g", True)])
def test_batches_for_a_gpu_arrive_however_small_shared_memory_is(mount, shares):
    private = (
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o {mount} tmpfs /dev/shm && "$@"',
        "sh",
    )
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot give a process its own /dev/shm")
    assert printed(*private, sys.executable, "-c", AS_FOR_CUDA) == str(shares)


@pytest.mark.parametrize("start", ["forkserver", "spawn"])
def test_a_plain_script_extracts_under_any_start_method(photos, tiny_clip, start):
    Path("script.py").write_text(SCRIPT)
    found = rapf.load_cache(printed(sys.executable, "script.py", start, photos, tiny_clip))
    alone = rapf.extract_features(photos, model=tiny_clip, batch_size=4, decoders=0, device="cpu", cache_dir="alone")
    assert np.allclose(found.train.features, rapf.load_cache(alone).train.features, atol=1e-5)


def test_a_daemon_which_may_have_no_children_extracts(photos, tiny_clip, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert len(rapf.load_cache(rapf.extract_features(photos, model=tiny_clip, batch_size=4)).train.labels) == 11


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT], ids=lambda stop: stop.name)
def test_no_decoder_outlives_its_extraction(photos, tiny_clip, stop):
    options = "--batch-size", 8, "--decoders", 2, "--device", "cpu", "--precision", "float32"
    with started(
        sys.executable, "-c", STALLED, "extract", "--dataset", photos, "--model", tiny_clip, *options
    ) as parent:
        assert parent.stdout.readline() == "encoding\n"
        decoders = psutil.Process(parent.pid).children(recursive=True)
        assert len(decoders) == 2
        time.sleep(1)  # for the second decoder to fill its pipe
        (os.killpg if stop == signal.SIGINT else os.kill)(parent.pid, stop)  # a terminal signals the whole group
        _, err = parent.communicate(timeout=60)  # it returns once no process holds the pipes open
    assert parent.returncode == (128 + stop if stop == signal.SIGINT else -stop)
    assert "Traceback" not in err
