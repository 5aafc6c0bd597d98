"""Decoding beside the encoder: it asks nothing of the user's program, and leaves it as it was."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import rapf

# As users write one: with no test of __name__.
SCRIPT = """
import multiprocessing, sys, rapf

multiprocessing.set_start_method("spawn", force=True)
print(rapf.extract_features(sys.argv[1], model=sys.argv[2], batch_size=4, decoders=2, device="cpu"))
"""


def test_a_plain_script_extracts_where_processes_are_spawned(photos, tiny_clip):
    Path("script.py").write_text(SCRIPT)
    found = rapf.load_cache(
        subprocess.check_output([sys.executable, "script.py", photos, tiny_clip], text=True).strip()
    )
    alone = rapf.extract_features(photos, model=tiny_clip, batch_size=4, decoders=0, device="cpu", cache_dir="alone")
    assert np.allclose(found.train.features, rapf.load_cache(alone).train.features, atol=1e-5)


def test_a_daemon_which_may_have_no_children_extracts(photos, tiny_clip, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert len(rapf.load_cache(rapf.extract_features(photos, model=tiny_clip, batch_size=4)).train.labels) == 11


def test_the_programs_number_of_threads_is_left_as_it_was(photos, tiny_clip):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        rapf.extract_features(photos, model=tiny_clip, batch_size=4, decoders=2)
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)
    finally:
        torch.set_num_threads(before)
