import pytest
from helpers import shared
from hypothesis import given
from hypothesis import strategies as st

from rapf import RapfError
from rapf.incremental.scenario import Scenario, read_order, seeded_order, task_sizes


def test_order_zero_is_the_fields_convention():
    assert seeded_order(100, 0)[:4] == (68, 56, 78, 8)
    assert seeded_order(100, 1) != seeded_order(100, 0)


@pytest.mark.parametrize(
    ("classes", "base", "increment", "sizes"),
    [
        (100, 50, 10, [50] + [10] * 5),
        (47, 7, 10, [7] + [10] * 4),
        (20, 0, 5, [5] * 4),
        (20, None, 20, [20]),
        (100, None, None, [10] * 10),
        (47, None, None, [7] + [4] * 10),
        (100, 55, None, [55] + [9] * 5),
        (3, None, None, [3]),
    ],
)
def test_task_sizes(classes, base, increment, sizes):
    scenario = Scenario(*task_sizes(classes, base, increment), tuple(range(classes)))
    assert [len(task) for task in scenario.tasks()] == sizes


@given(st.integers(1, 300), st.data())
def test_with_no_increment_given_every_class_arrives_once_in_order(classes, data):
    base, order = data.draw(st.none() | st.integers(0, classes)), seeded_order(classes, 0)
    assert sum(Scenario(*task_sizes(classes, base, None), order).tasks(), ()) == order


def test_an_increment_that_does_not_fit_says_what_would():
    with pytest.raises(RapfError, match=r"7 would be left over. Use --base 7, or an --increment of 1, 47"):
        Scenario(0, 10, tuple(range(47)))


@pytest.mark.parametrize(
    ("name", "classes", "start"),
    [("cifar100_order", 100, (87, 0)), ("cub200_order", 200, (110, 54)), ("imagenet_R_order", 200, (29, 75))],
)
def test_the_authors_order_files(name, classes, start):
    assert read_order(shared(f"official/{name}.yaml"), classes)[:2] == start


def test_the_authors_imagenet100_order_is_order_zero():
    assert read_order(shared("official/imagenet100.yaml"), 100) == seeded_order(100, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "  class_order: [2, 0,\r\n 1]",
        "# café\nclass_order:\n\t- 2\n\t- 0\n\t- 1",
        "[2, 0, 1]",
        "2\r\n0\r\n01\r\n\r\n",
        "2;0;1",
        "2,0,1\n",
    ],
)
def test_order_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "order").write_bytes(text.encode(encoding))
    assert read_order(tmp_path / "order", 3) == (2, 0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 1", "repeats class 1 and lacks class 2"),
        ("1 2 3", "lacks class 0 and has the unknown class 3"),
        ("0 1 cat", "'cat' where class numbers belong"),
        ("", "holds no class order"),
        ("[0, 1", "Could not read"),
    ],
)
def test_a_bad_order_file_names_the_fault(tmp_path, text, message):
    (tmp_path / "order").write_text(text)
    with pytest.raises(RapfError, match=message):
        read_order(tmp_path / "order", 3)
