"""NVIDIA cards that torch counts and cannot use."""

import pytest
import torch
from helpers import splits

import rapf
from rapf import RapfError, devices
from rapf.devices import pick_device
from rapf.experiment import dispatch

OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
V100, A100 = (7, 0), (8, 0)
each_fault = pytest.mark.parametrize(("card", "cause"), [(OLD_DRIVER, "too old"), (V100, "capability, 7.0")])


@pytest.fixture
def install(monkeypatch):
    """Return a function that gives the machine cards: each a compute capability, or what starting CUDA raises."""

    def install(*cards, builds=("sm_75", "sm_80", "sm_100", "compute_100")):
        def capability(index):
            if isinstance(cards[index], Exception):
                raise cards[index]
            return cards[index]

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(builds))

    return install


@each_fault
def test_auto_learns_on_the_cpu_and_says_why_once(install, card, cause, caplog):
    install(card)
    train, test = splits(classes=3)
    classifier = rapf.Classifier()
    classifier.learn(rapf.cache_from_arrays(train.features, train.labels, test.features, test.labels))
    assert len(classifier.predict(test.features)) == len(test.labels)
    assert caplog.text.count("The CPU is used") == caplog.text.count(cause) == 1
    assert not dispatch.can_fork()
    install(A100)
    assert pick_device("auto") == torch.device("cuda")
    devices._warn_once.cache_clear()


@each_fault
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_naming_the_card_is_refused_with_the_cause(install, card, cause, name):
    install(card)
    with pytest.raises(RapfError, match=f"{cause}.*--device cpu"):
        pick_device(name)


def test_the_first_usable_card_is_taken(install):
    install(V100, (9, 0), (8, 6), (12, 0))
    assert pick_device("auto") == pick_device("cuda") == torch.device("cuda:2")
    assert pick_device("cuda:3") == torch.device("cuda:3")
    with pytest.raises(RapfError, match=r"capability, 9\.0"):
        pick_device("cuda:1")


def test_an_amd_card_is_usable(install):
    install((9, 4), builds=["gfx90a", "gfx942"])
    assert pick_device("auto") == torch.device("cuda")


def test_the_cpu_is_picked_without_starting_cuda(install):
    install(AssertionError("CUDA was started"))
    assert pick_device("cpu") == torch.device("cpu")
