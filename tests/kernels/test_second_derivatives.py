"""Second derivatives of the rows that stop short of them, since those need many kernels."""

import pytest

from . import test_table as table_tests
from .row import TWICE
from .table import select, sequence, vision

ROWS = [
    row
    for row in (*select.ROWS, *sequence.ROWS, *vision.ROWS)
    if TWICE not in row.classes and row.name not in ("any", "all", "one_hot", "nms")
]


@pytest.mark.full
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_row_twice(row, pytestconfig):
    table_tests.test_row(row, TWICE, "checked", [0], pytestconfig.getoption("--seed"))
