"""Each method, and each variant of RAPF, gives the accuracies that the release gave after each task."""

import pytest
from release_inputs import PINNED, VARIANTS, pinned_cache, pinned_figures, recorded

POINTS = 0.25  # two test rows in the first task, and nine in the last
LOSS_SHARE = 0.005
FIGURES = recorded("pinned")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return pinned_cache(tmp_path_factory.mktemp("pinned"))


@pytest.mark.parametrize("setting", [setting for setting in PINNED if setting != "proof"])  # its training was wrong
def test_a_setting_gives_the_releases_figures(cache, setting):
    figures, expected = pinned_figures(cache, setting), FIGURES[setting]
    assert figures["accuracy"] == pytest.approx(expected["accuracy"], abs=POINTS)
    assert figures["pairs"] == expected["pairs"]
    assert figures["loss"] == pytest.approx(expected["loss"], rel=LOSS_SHARE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_tolerance_tells_each_variant_from_stock_rapf(variant):
    stock, other = FIGURES["rapf"], FIGURES[f"rapf {variant}"]
    same_accuracy = other["accuracy"] == pytest.approx(stock["accuracy"], abs=2 * POINTS)
    assert not (same_accuracy and other["loss"] == pytest.approx(stock["loss"], rel=2 * LOSS_SHARE))
