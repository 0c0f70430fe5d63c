"""What `tilegrad train` makes of a table, however it was saved. Nothing here trains."""

import csv
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tilegrad.cli.train.settings import Settings
from tilegrad.cli.train.sources import read_data
from tilegrad.data import limits
from tilegrad.data.labels import hold_out

from ..commands import command, houses, write_table  # noqa: F401

HEADER, *ROWS = HOUSES = houses(60)


def read(path, target="band", **options):
    return read_data(Settings("tabular", str(path), 1, 8, 0.1, 0, None, target=target, **options))


def changed(column, change, rows=None):
    place = HEADER.index(column)
    return [HEADER] + [
        [change(x) if j == place and (rows is None or i in rows) else x for j, x in enumerate(row)]
        for i, row in enumerate(ROWS)
    ]


def grouped(mark):
    return changed("price", lambda x: f"{int(x):,}".replace(",", mark))


def with_commas(rows):
    return [[row[0], row[1].replace(".", ","), *row[2:]] for row in rows]


SAME = {
    "semicolons and decimal commas": (with_commas(HOUSES), {"delimiter": ";"}),
    "decimal commas in quotes": (with_commas(HOUSES), {}),
    "thousands commas": (grouped(","), {}),
    "thousands points": (with_commas(grouped(".")), {"delimiter": ";"}),
    "thousands spaces": (grouped("\u202f"), {}),
    "tabs": (HOUSES, {"delimiter": "\t"}),
    "a byte order mark and quotes": (HOUSES, {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL}),
    "old line ends": (HOUSES, {"lineterminator": "\r"}),
    "a title": ([["Houses by band, 2024"], [], ["rows", "all"], *HOUSES], {"delimiter": ";"}),
    "a line break in a name": ([[*HEADER[:2], "all\nrooms", *HEADER[3:]], *ROWS], {}),
    "line breaks in cells": (changed("city", lambda x: x.replace(" ", "\n")), {}),
    "empty rows": ([HEADER, [], *ROWS[:9], [""] * 7, ["  "], *ROWS[9:], [], [""] * 7], {}),
    "an empty last column": ([[*row, ""] for row in HOUSES], {}),
    "spaces": ([[f" {x} " for x in row] for row in HOUSES], {}),
    "capitals": ([[x.upper() for x in HEADER], *changed("band", str.upper, range(9))[1:]], {}),
    "loose accents": (changed("city", lambda x: x.replace("ö", "o\u0308"), range(30)), {}),
    "gaps in words": (changed("area", lambda x: x or "N/A"), {}),
    "exponents": (changed("price", lambda x: f"{int(x):.6E}"), {}),
}


def assert_same(got, expected):
    np.testing.assert_equal((got.train, got.test), (expected.train, expected.test))
    assert got.preparation.classes == expected.preparation.classes


@pytest.mark.parametrize("name", SAME)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    rows, dialect = SAME[name]
    clean = read(write_table(tmp_path / "clean.csv", HOUSES))
    assert_same(read(write_table(tmp_path / "other [1].CSV", rows, **dialect)), clean)


def test_decimal_commas_in_every_column(tmp_path):
    (path := tmp_path / "t.csv").write_text("x;y\n" + "".join(f"{i},5;{i},25\n" for i in range(9)))
    data = read(path, "y")
    assert_array_equal(data.train.x[:, 0] - data.train.y, 0.25)


def test_parquet_reads_as_csv_does(tmp_path):
    import pyarrow.csv
    import pyarrow.parquet

    table = pyarrow.csv.read_csv(path := write_table(tmp_path / "t.csv", HOUSES))
    table = table.set_column(3, "city", table["city"].dictionary_encode())
    pyarrow.parquet.write_table(table, parquet := tmp_path / "t.parquet")
    assert_same(read(parquet), read(path))
    parquet.write_bytes(parquet.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*t\.parquet"):
        read(parquet)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    path = write_table(tmp_path / "t.csv", HOUSES, encoding)
    with pytest.raises(ValueError, match=r"not UTF-8 text.*--encoding"):
        read(path)
    assert_same(read(path, encoding=encoding), read(write_table(tmp_path / "c.csv", HOUSES)))


def test_a_comma_that_may_be_either_is_asked_about(tmp_path):
    rows = [row[5:] for row in grouped(",")]
    with pytest.raises(ValueError, match=r"row 2 of the column price.*--decimal"):
        read(path := write_table(tmp_path / "t.csv", rows))
    assert_allclose(read(path, decimal=".").train.x, 1000 * read(path, decimal=",").train.x)


def test_no_decimal_mark_is_guessed(tmp_path):
    def written(header, row):
        (path := tmp_path / "t.csv").write_text(header + "".join(map(row.format, range(1, 30))))
        return path

    thousands = written("rooms;price\n", "{0}0;{0}.125\n")
    with pytest.raises(ValueError, match=r"'1.125' in row 2 of the column price.*--decimal"):
        read(thousands, "price")
    assert read(thousands, "price", decimal=",").train.y.min() > 1000
    lists = written("floors,price\n", '"1,{0}",{0}.125\n')  # which look like decimal commas
    with pytest.raises(ValueError, match="--decimal"):
        read(lists, "price")
    assert set(read(written("rooms,price\n", "{0}0,{0}.125\n"), "price").train.y % 1) == {0.125}


def test_no_header_is_guessed(tmp_path):
    rows = [["", "kind", "fraud"], *([f"A{i}", "abc"[i % 3], "ok"] for i in range(20))]
    rows[9][2] = rows[15][2] = "fraud"
    path = write_table(tmp_path / "t.csv", rows)
    with pytest.raises(ValueError, match="may be row 1 or row 10: give --header-row"):
        read(path, "fraud")
    data = read(path, "fraud", header_row=1)
    assert len(data.train.y) + len(data.test.y) == 20
    titled = read(write_table(path, [["band", "all"], *HOUSES]), header_row=2)
    assert_same(titled, read(write_table(path, HOUSES)))
    with pytest.raises(ValueError, match="is empty in row 99"):
        read(path, header_row=99)


@pytest.mark.parametrize("rows", [[5], [5, 9]])
def test_a_stray_quotation_mark_swallows_no_rows(tmp_path, rows):
    lines = map(",".join, changed("band", '"{}'.format, rows))
    (path := tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    with pytest.raises(ValueError, match="stray quotation mark in row 7"):
        read(path, "price")


def test_what_each_column_is_taken_for(tmp_path):
    more = {
        "": lambda i: i,
        "CustomerId": lambda i: i * i + 7,
        "code": lambda i: f"A-{i}",
        "remark": lambda i: f"see {i // 3 * 2 + i % 2}",
        "sold": lambda i: f"2024-{i % 12 + 1:02}-{i % 28 + 1:02}",
        "built": lambda i: f"{i % 28 + 1}/{i % 12 + 1}/1990",
        "doors": lambda i: ["2", "4", "5+"][i % 3],
        "country": lambda i: "NO",
        "blank": lambda i: "",
    }
    rows = [HEADER + [*more]] + [row + [f(i) for f in more.values()] for i, row in enumerate(ROWS)]
    path = write_table(tmp_path / "t.csv", rows)
    columns = read(path, ignore=("Price",), categories=("rooms",)).preparation.columns
    assert {x.name: x.categories or x.kind for x in columns} == {
        **dict.fromkeys(["id", "column 8", "CustomerId", "code"], "an identifier"),
        "area": "numbers",
        "rooms": [*"12345"],
        "city": ["Köln", "New York", "Oslo"],
        "garden": ["no", "yes"],
        "price": "as --ignore asks",
        "remark": "free text",
        "sold": "dates",
        "built": "dates that are not written as YYYY-MM-DD",
        "doors": ["2", "4", "5+"],
        "country": "always the same",
        "blank": "empty",
    }
    assert read(path, numbers=("id",)).preparation.columns[0].kind == "numbers"


def test_the_target_decides_the_task_unless_it_is_given(tmp_path):
    path = write_table(tmp_path / "t.csv", HOUSES)
    assert read(path, "rooms").preparation.classes == [*"12345"]
    assert read(path, "rooms", task="regression").preparation.classes == []
    assert read(path, "price").preparation.classes == []
    assert len(read(path, "price", task="classification", test=str(path)).preparation.classes) == 60


def test_only_the_training_rows_are_learnt_from(tmp_path):
    path = write_table(tmp_path / "t.csv", HOUSES)
    other = [row[::-1] for row in [HEADER, ["1", "1e9", "1", "Lima", "no", "5", "cheap"]]]
    data = read(path, test=str(write_table(tmp_path / "test.csv", other)))
    assert data.preparation.mean[0] == pytest.approx(np.mean([float(x[1]) for x in ROWS if x[1]]))
    assert data.test.x.tolist() == [[1e9, 1, -1, 0, 5]]
    held = read(path)
    assert held.preparation.mean[0] == pytest.approx(np.nanmean(held.train.x[:, 0]))


def test_large_close_values_are_centred_before_they_are_rounded(tmp_path):
    rows = [["t", "y"], *([1e12 + i % 4, "ab"[i % 2]] for i in range(40))]
    data = read(write_table(tmp_path / "t.csv", rows), "y")
    assert len(np.unique(data.preparation.for_device(data.train.x))) == 4


def test_the_share_that_is_held_out_is_seeded_and_stratified():
    y = np.repeat([0, 1, 2, 3], [100, 15, 2, 1])
    for seed in range(9):
        train, test = hold_out(y, seed, classes=True)
        assert sorted([*train, *test]) == [*range(len(y))]
        assert np.bincount(y[test])[:2].tolist() == [20, 3]
        assert set(y[train]) == {0, 1, 2, 3}
    assert_array_equal(test, hold_out(y, 8, classes=True)[1])
    assert set(test) != set(hold_out(y, 7, classes=True)[1])
    assert (hold_out(np.arange(50.0), 0, classes=False)[1] // 5).tolist() == [*range(10)]


def test_lone_classes_spellings_and_gaps_in_the_target_are_named(tmp_path):
    rows = changed("band", str.upper, [0])
    rows[2][-1], rows[3][-1] = "palace", ""
    notes = "\n".join(read(write_table(tmp_path / "t.csv", rows)).notes)
    assert "only one sample, too few to learn and test: palace" in notes
    assert "left out: 1 samples for which band is empty" in notes
    assert f"one class: {ROWS[0][-1].upper()} = {ROWS[0][-1]} (--exact-labels" in notes
    exact = read(tmp_path / "t.csv", exact_labels=True)
    assert exact.preparation.classes[exact.train.y[0]] == ROWS[0][-1].upper()


def test_a_label_that_looks_like_a_gap_can_be_a_class(tmp_path):
    path = write_table(tmp_path / "t.csv", changed("band", lambda x: x.replace("cheap", "NA")))
    assert "empty labels: NA (--exact-labels" in "".join(read(path).notes)
    data = read(path, exact_labels=True)
    assert data.preparation.classes == ["=fair", "NA", "steep"]
    assert len(data.train.y) + len(data.test.y) == len(ROWS)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([HEADER], "has a header, but no rows"),
        ([row[:-1] for row in HOUSES], "has no column band: it has id, area"),
        ([[*row, row[1].upper()] for row in HOUSES], "several columns named area"),
        ([*HOUSES[:5], ROWS[5][:3]], "Row #6: Expected 7 columns, got 3"),
        (changed("area", "about {}".format, [3]), "'about .*' in row 5 of the column area"),
        (changed("area", lambda x: "inf", [3]), "'inf' in row 5"),
        (changed("price", "{} €".format), "needs plain numbers.*--ignore"),
        ([*HOUSES, ["Total", "9", "9", "", "", "9", ""]], "row 62 .*delete that row of totals"),
        (changed("band", lambda x: "cheap"), "only the label cheap"),
        ([[row[0], row[-1]] for row in HOUSES], r"no column to learn from.*id \(an identifier\)"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, command, rows, message):  # noqa: F811
    path = write_table(tmp_path / "t.csv", rows)
    command.refuses(message, "train", "--data", path, "--target", "band")
    assert str(path) in command.err


def test_options_limits_and_a_missing_library_are_named(tmp_path, command, monkeypatch):  # noqa: F811
    train = "train", "--data", write_table(tmp_path / "t.csv", [["Houses"], *HOUSES])
    command.refuses("--target: id, area", *train)
    command.refuses("--augment does not apply to a table", *train, "--augment")
    command.refuses("--target does not apply to the digits", "train", "--target", "y")
    command.refuses("no column size", *train, "--target", "band", "--ignore", "size")
    monkeypatch.setattr(limits, "memory", lambda: 8000)
    command.refuses("the limit is 1,000, 1/8 of the memory", *train)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name in ("tilegrad.data.table", "tilegrad.cli.train.tables"):
        monkeypatch.delitem(sys.modules, name)
    command.refuses("pip install pyarrow", *train)
