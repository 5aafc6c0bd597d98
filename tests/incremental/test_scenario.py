import pytest
from helpers import shared
from hypothesis import given
from hypothesis import strategies as st

from rapf import RapfError
from rapf.extract.text_tables import read_order
from rapf.incremental.scenario import Scenario, seeded_order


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
    scenario = Scenario.of({"base": base, "increment": increment}, classes)
    assert [len(task) for task in scenario.tasks(tuple(range(classes)))] == sizes


@given(st.integers(1, 300), st.data())
def test_with_no_increment_given_every_class_arrives_once_in_order(classes, data):
    base, order = data.draw(st.none() | st.integers(0, classes)), seeded_order(classes, 0)
    assert sum(Scenario.of({"base": base}, classes).tasks(order), ()) == order


def test_uneven_tasks_that_start_with_two_equal_ones_are_not_taken_for_datasets():
    assert Scenario.of({"tasks": "2+2+1"}, 5).flags() == ["--tasks", "2+2+1"]


def test_an_increment_that_does_not_fit_says_what_would():
    with pytest.raises(RapfError, match=r"7 would be left over. Use --base 7, or an --increment of 1, 47"):
        Scenario.of({"base": 0, "increment": 10}, 47)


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
        "2E+00\n0E+00\n1E+00",
        "2,0,1\n",
        'My order;\r\n;\r\nclass;\r\n"2";\r\n"0";\r\n"1";',
        "2.000000000000000000e+00\n0.000000000000000000e+00\n1.0",
        "class_order = [2  0\t1]  # seed 7",
        "---\n- 2\n- 0\n- 1",
        '{"seed": 7, "class_order": [2, 0, 1]}',
    ],
)
def test_order_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "order").write_bytes(text.encode(encoding))
    assert read_order(tmp_path / "order", 3) == (2, 0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 1", "repeats class 1 and lacks class 2"),
        ("1 2 3", "lacks class 0 and has the unknown class 3. It seems to count from 1"),
        ("0 1 cat", "'cat' where class numbers belong"),
        ("", "holds no class order"),
        ("class_order: [0, 1", "Could not read"),
        ("[0, 1", "lacks class 2"),
        ("0 1 2.5", "'2.5' where class numbers belong"),
        ("0,2\n1,0\n2,1", "repeats class 0, 2, 1"),
        ("class_order: [[0, 1], [2]]", "where class numbers belong"),
        ("0 " * 500_001, "1,000,002 bytes, and the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_order_file_names_the_fault(tmp_path, text, message):
    (tmp_path / "order").write_text(text)
    with pytest.raises(RapfError, match=message):
        read_order(tmp_path / "order", 3)


@given(st.integers(1, 60).flatmap(lambda classes: st.permutations(range(classes))), st.data())
def test_any_order_is_read_back_and_any_slip_in_it_is_named(tmp_path_factory, order, data):
    path = tmp_path_factory.getbasetemp() / "order"
    joint = data.draw(st.sampled_from([",", ", ", ";", " ", "\t", "\r\n", ",\n  "]))
    frame = data.draw(st.sampled_from(["{}", "[{}]\n", "class\n{}\n\n", "  class_order: [{}]"]))
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    path.write_bytes(frame.format(joint.join(map(str, order))).encode(encoding))
    assert read_order(path, len(order)) == tuple(order)
    repeated = data.draw(st.sampled_from(order))
    path.write_bytes(frame.format(joint.join(map(str, [*order, repeated]))).encode(encoding))
    with pytest.raises(RapfError, match=rf"repeats class {repeated} and lacks class {len(order)}\."):
        read_order(path, len(order) + 1)


@given(st.integers(0, 30), st.integers(1, 12), st.integers(1, 8), st.integers(0, 99))
def test_any_scenario_that_fits_has_its_sizes_and_every_class_once(base, increment, steps, number):
    order = seeded_order(base + increment * steps, number)
    tasks = Scenario(base, increment).tasks(order)
    assert [len(task) for task in tasks] == [base] * bool(base) + [increment] * steps
    assert sum(tasks, ()) == order
    assert sorted(order) == list(range(len(order)))
