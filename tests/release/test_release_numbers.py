"""Each method, and each variant of RAPF, gives the accuracies that the releases gave after each task."""

import pytest
from release_inputs import PINNED, STORED, VARIANTS, pinned_cache, pinned_figures, recorded

POINTS = 0.25  # two test rows in the first task, and nine in the last
LOSS_FRACTION = 0.005
RECORDED = {release: recorded(release, "pinned") for release in STORED}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return pinned_cache(tmp_path_factory.mktemp("pinned"))


@pytest.mark.parametrize("setting", [each for each in PINNED["0.2"] if each != "proof"])  # its training was wrong
def test_a_setting_gives_the_numbers_of_each_release_that_had_it(cache, setting):
    found = pinned_figures(cache, setting)
    for expected in [RECORDED[release][setting] for release in STORED if setting in PINNED[release]]:
        assert found["accuracy"] == pytest.approx(expected["accuracy"], abs=POINTS)
        assert found["pairs"] == expected["pairs"]
        assert found["loss"] == pytest.approx(expected["loss"], rel=LOSS_FRACTION, abs=1e-6)  # stored to six places


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_tolerance_tells_each_variant_from_stock_rapf(variant):
    stock, other = RECORDED["0.1"]["rapf"], RECORDED["0.1"][f"rapf {variant}"]
    same_accuracy = other["accuracy"] == pytest.approx(stock["accuracy"], abs=2 * POINTS)
    assert not (same_accuracy and other["loss"] == pytest.approx(stock["loss"], rel=2 * LOSS_FRACTION))
