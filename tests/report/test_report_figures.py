"""What the figures show, read from their artists."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image
from report_inputs import hinge_twins, hostile_runs, plots, result, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a missing glyph, or a layout that does not fit


def figures(formats=()):
    return {plot.name: plot.figure for plot in plots(formats)}


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_accuracy_has_a_band_and_cost_a_point():
    save(result(40, trained_weights=4096), result(60, order=1, trained_weights=4096, seconds=2.5))
    drawn = figures()
    (axes,) = drawn["accuracy"].axes
    assert axes.lines[0].get_xydata().tolist() == [[2, 90], [4, 50]]
    band = axes.collections[0].get_paths()[0].vertices
    assert sorted(set(band[band[:, 0] == 4, 1])) == pytest.approx([50 - 200**0.5, 50 + 200**0.5])
    assert [axes.lines[0].get_xydata().tolist() for axes in drawn["cost"].axes] == [[[4096, 50]], [[2, 50]]]


@pytest.mark.parametrize(
    ("validated", "named"),
    [(True, ["rapf alpha=29", "ncm", "rapf: 29 other settings"]), (False, ["ncm", "rapf: 30 settings"])],
)
def test_a_crowd_names_only_what_validation_chose(validated, named):
    save(*(result(90 - n, held_out=n if validated else None, params={"alpha": n}) for n in range(30)))
    save(result(method="ncm", held_out=5 if validated else None))
    drawn = figures()
    assert legend(drawn["accuracy"]) == legend(drawn["cost"]) == named


def test_a_setting_over_other_orders_is_drawn_and_marked():
    save(
        result(), result(order=1), result(method="ncm"), result(method="joint"), result(method="proof", keeps_rows=True)
    )
    assert legend(figures()["accuracy"]) == [
        "ncm",
        "proof (exemplars)",
        "joint (not incremental)",
        "rapf (other orders)",
    ]


def test_sensitivity_passes_through_the_validation_winner():
    for a, alpha in enumerate([0.5, 0.6, "auto"]):
        save(*(result(90 - a - e, held_out=10 * a + e, params={"alpha": alpha, "epochs": e}) for e in (1, 5)))
    drawn = figures()
    by_alpha = drawn["sensitivity-rapf"].axes[0]
    assert [label.get_text() for label in by_alpha.get_xticklabels()] == ["0.5", "0.6", "auto"]
    assert [list(bars.lines[0].get_ydata()) for bars in by_alpha.containers] == [[5, 15, 25], [85, 84, 83]]
    assert legend(drawn["sensitivity-rapf"]) == ["Validation Last", "Test Last"]
    assert {axes.get_title(): axes.images[0].get_array().tolist() for axes in drawn["heat-rapf"].axes} == {
        "Validation Last (%)": [[1, 11, 21], [5, 15, 25]],
        "Test Last (%)": [[89, 88, 87], [85, 84, 83]],
    }


def test_a_random_search_is_a_cloud_with_few_ticks():
    random = np.random.default_rng(0)
    for n in range(40):
        save(result(held_out=n, params={"alpha": random.uniform(0.3, 0.8), "lr": 10 ** random.uniform(-4.1, -1.9)}))
    drawn = figures()
    assert "heat-rapf" not in drawn
    by_lr = drawn["sensitivity-rapf"].axes[1]
    assert len(by_lr.lines[0].get_xdata()) == 39
    assert 2 <= len(by_lr.get_xticks()) <= 5
    assert [float(text.get_text()) for text in by_lr.get_xticklabels()] == pytest.approx(by_lr.get_xticks(), 0.01)
    assert by_lr.get_xscale() == "log"


def test_the_difference_is_b_less_a():
    save(*hinge_twins())
    drawn = figures()
    a, b, difference = (axes.images[0].get_array()[0].tolist() for axes in drawn["confusion"].axes[:3])
    assert (a, b, difference) == ([54, 0, 40, 6], [80, 8, 12, 0], [26, 8, -28, -6])
    assert [text.get_text() for text in drawn["confusion"].axes[0].get_yticklabels()] == ["dog", "bee", "ant", "cat"]
    assert [[bar.get_width() for bar in axes.patches] for axes in drawn["hinge"].axes] == [[20, 6], [3, 4]]


def test_many_classes_share_a_cell_of_the_confusion_matrix():
    classes = list(range(400))
    many = {"order": tuple(classes), "increment": 200, "names": tuple(map(str, classes)), "labels": classes}
    save(result(**many, predictions=[1, 399, *classes[2:]]))
    matrix = figures()["confusion"].axes[0].images[0].get_array()
    assert (matrix.shape, matrix[0, 0], matrix[0, -1], matrix[1, 1]) == ((200, 200), 50, 50, 100)


def test_one_task_and_a_class_without_test_rows_can_be_drawn():
    one_task = {"increment": 4, "correct": [[1]], "test_rows": [2], "labels": [0, 1], "predictions": [0, 0]}
    save(result(**one_task, trained_weights=0, seconds=0.0001))
    assert list(figures(["png"])) == ["accuracy", "cost", "confusion"]


def test_figures_save_as_pdf_and_png_whatever_the_names_and_the_users_style(cli):
    save(*hostile_runs())
    with matplotlib.rc_context({"text.usetex": True, "savefig.dpi": 10}):
        assert cli("report", "--figures", "out/figures").code == 0
    files = sorted(path for path in Path().rglob("*.*") if path.parts[0] != "runs")
    assert {path.parent for path in files} == {Path("out/figures")}
    kinds = ["accuracy", "confusion", "cost", "distances", "heat-rapf", "hinge", "sensitivity-rapf"]
    assert [path.name.partition("-bbbbbbbb-b0-inc2-validation0-1-")[2] for path in files] == [
        f"{kind}.{ending}" for kind in kinds for ending in ("pdf", "png")
    ]
    for pdf, png in zip(files[::2], files[1::2], strict=True):
        assert pdf.read_bytes().startswith(b"%PDF")
        assert b"/Type3" not in pdf.read_bytes()
        with Image.open(png) as image:
            assert image.width >= 700
