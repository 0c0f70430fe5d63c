"""Reads a CSV, TSV or Parquet file with pyarrow, and gives its columns by name."""

import csv
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..engine.optional import needing
from .labels import GAPS, Labels, key_of, some, tidy
from .limits import MOST_FEATURES, check_fits

with needing("pyarrow", "reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet

_LINES_ABOVE = 50  # the most that may come before the header
_LARGEST = 3e38  # that float32 holds
_NO_NUMBER = pa.array([*GAPS, "-", "none"])
_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)? ?(Z|[+-]\d\d:?\d\d)?$"


def _number_pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{',' if mark == '.' else '.'} ']\d{{3}})+"
    return rf"^[+-]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"


def _where(mask: Any, values: Any) -> Any:
    return pc.if_else(mask, values, pa.scalar(None, values.type))


class Format(NamedTuple):
    """What the user has said of a file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None  # from 1


class _Line(NamedTuple):
    """A line that may be the header. A cell with line breaks takes it on to the line `last`."""

    cells: list[str]
    separator: str
    number: int
    last: int

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Table:
    """The header is the first line with the names `sought`. Every fault is a `ValueError`."""

    def __init__(self, path: Path, sought: Sequence[str], format: Format) -> None:
        self.path, self._format, self._first_row, self._separator = path, format, 1, ","
        self._marks: dict[str, str | None] = {}
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                names, columns = self._read_parquet()
            else:
                names, columns = self._read_text(sought, format.encoding or "utf-8")
        except UnicodeError:
            raise ValueError(
                f"{path} is not {format.encoding or 'UTF-8'} text: name its encoding, "
                "such as --encoding cp1252 or --encoding utf-16"
            ) from None
        except (pa.ArrowException, csv.Error) as error:
            raise ValueError(f"cannot read {path}: {tidy(str(error)):.300}") from None
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
        if len(names) > MOST_FEATURES:
            raise ValueError(f"{path} has {len(names):,} columns: the limit is {MOST_FEATURES:,}")

        filled = [pc.is_valid(x) if x.type != pa.string() else pc.not_equal(x, "") for x in columns]
        kept = reduce(pc.or_, filled)  # spreadsheets leave rows and columns of nothing
        self.row_numbers = np.flatnonzero(kept.to_numpy()) + self._first_row  # as spreadsheets do
        self.names, self._columns = [], {}
        for place, (name, column) in enumerate(zip(map(tidy, names), columns, strict=True)):
            if name or pc.any(filled[place]).as_py():
                self.names.append(name or f"column {place + 1}")
                self._columns[key_of(self.names[-1])] = column.filter(kept)
        if twice := [key for key, n in Counter(map(key_of, self.names)).items() if n > 1]:
            raise ValueError(f"{path} has several columns named {some(twice)}: rename them")
        self.check_has(sought)
        if not len(self):
            raise ValueError(f"{path} has a header, but no rows")

    def _read_parquet(self) -> tuple[list[str], list[Any]]:
        with self.path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            cells = parquet.metadata.num_rows * parquet.metadata.num_columns
            check_fits(f"{self.path}, unpacked,", 8 * cells, 8)
            table = parquet.read()

        def plain(x: Any) -> Any:
            if pa.types.is_floating(x.type) or pa.types.is_decimal(x.type):
                return pc.cast(x, pa.float64())
            if pa.types.is_nested(x.type) or "binary" in str(x.type):
                return pa.chunked_array([pa.nulls(len(x), pa.float64())])
            return pc.utf8_trim_whitespace(pc.fill_null(pc.cast(x, pa.string()), ""))

        return table.column_names, [*map(plain, table.columns)]

    def _first_lines(self, encoding: str) -> list[_Line]:
        separator, row, found = self._format.separator, self._format.header_row, []
        with self.path.open(encoding=encoding) as file:
            texts = islice(iter(lambda: file.readline(1 << 22), ""), (row or 0) + _LINES_ABOVE)
            lines = [text.lstrip("\ufeff") for text in texts]
        for above in [*range(len(lines))][slice(row - 1, row) if row else slice(None)]:
            mark = separator or "\x1f"  # which parts nothing
            with suppress(csv.Error):
                mark = separator or csv.Sniffer().sniff(lines[above], ",;\t|").delimiter
            reader = csv.reader(lines[above:], delimiter=mark, skipinitialspace=True)
            found.append(_Line(next(reader), mark, above + 1, above + reader.line_num))
        return [line for line in found if line.width]

    def _header(self, sought: Sequence[str], encoding: str) -> _Line:
        if not (lines := self._first_lines(encoding)):
            row = self._format.header_row
            raise ValueError(f"{self.path} is empty" + f" in row {row}" * bool(row))
        held = [len({*map(key_of, sought)} & {*map(key_of, line.cells)}) for line in lines]
        lines = [line for line, count in zip(lines, held, strict=True) if count == max(held)]
        first, widest = lines[0], max(lines, key=lambda line: line.width)
        if not max(held):
            self.names, self._columns = widest.cells, {}
            self.check_has(sought)
            return widest  # nothing was sought, and the names serve only for a message
        if widest is not first:  # a title may hold a column's name, and so may a row of data
            raise ValueError(
                f"the header of {self.path} may be row {first.number} or row {widest.number}: "
                "give --header-row"
            )
        return first

    def _check_quotes(self, header: _Line, encoding: str) -> None:
        """pyarrow takes all the rows after a stray quotation mark for one cell."""
        row = header.number
        with self.path.open(encoding=encoding) as file:
            try:
                lines = islice(file, header.last, None)
                for _ in csv.reader(lines, delimiter=header.separator, strict=True):
                    row += 1
            except csv.Error:
                raise ValueError(
                    f"{self.path} has a stray quotation mark in row {row + 1}: close or delete it"
                ) from None

    def _read_text(self, sought: Sequence[str], encoding: str) -> tuple[list[str], list[Any]]:
        check_fits(self.path, self.path.stat().st_size, 8)
        csv.field_size_limit(sys.maxsize)
        header = self._header(sought, encoding)
        self._first_row, self._separator = header.number + 1, header.separator
        places = [str(i) for i in range(len(header.cells))]
        try:
            with self.path.open("rb") as raw:
                table = pyarrow.csv.read_csv(
                    raw,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,  # an error then has the number of its row
                        block_size=1 << 24,
                        skip_rows=header.last,
                        column_names=places,
                        encoding=encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=header.separator,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
                )
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise UnicodeError from None
            raise
        if any(pc.any(pc.match_substring_regex(x, r"[\r\n]")).as_py() for x in table.columns):
            self._check_quotes(header, encoding)
        return header.cells, [pc.utf8_trim_whitespace(column) for column in table.columns]

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, name: str) -> bool:
        return key_of(name) in self._columns

    def check_has(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self]:
            hint = "" if self._columns else ". If those are parted wrongly, give --separator"
            raise ValueError(
                f"{self.path} has no column {some(missing)}: it has {some(self.names, 40)}{hint}"
            )

    def last_row(self) -> dict[str, str]:
        return {name: self._texts(name)[-1].as_py() for name in self.names}

    def cell(self, name: str, row: int) -> str:
        """A cell and its place, for a message."""
        value = self._columns[key_of(name)][int(row)].as_py()
        return f"{self.path} has {value!r:.40} in row {self.row_numbers[row]} of the column {name}"

    def _texts(self, name: str) -> Any:
        return pc.fill_null(pc.cast(self._columns[key_of(name)], pa.string()), "")

    def _folded(self, name: str) -> Any:
        texts = self._texts(name)
        if not pc.all(pc.string_is_ascii(texts)).as_py():  # wide digits, no-break spaces, a minus
            texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "−", "-")
        return pc.utf8_lower(texts)

    def _shown_mark(self, name: str) -> str | None:
        """The column's decimal mark, if a cell shows it as 12,5 and 1.234,5 do."""
        if self._columns[key := key_of(name)].type == pa.string() and key not in self._marks:
            point, comma = (self.matches(name, _number_pattern(mark)).sum() for mark in ".,")
            self._marks[key] = "." if point > comma else "," if comma > point else None
        return self._marks.get(key)

    @property
    def _usual_mark(self) -> str:
        return "," if self._separator == ";" else "."

    def check_decimals(self, name: str) -> None:
        """Raises for a column of numbers like 1,234, unless the rest of the file settles them."""
        is_text = self._columns[key_of(name)].type == pa.string()
        if self._format.decimal or not is_text or self._shown_mark(name):
            return
        if not (unclear := self.matches(name, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}(e|$)")).any():
            return
        shown = {*map(self._shown_mark, self.names)} - {None}
        is_plain = not shown and self._separator == "," and not self.matches(name, ",").any()
        if shown != {self._usual_mark} and not is_plain:
            raise ValueError(
                f"{self.cell(name, int(unclear.argmax()))}, which may have decimals or thousands: "
                "give --decimal . or --decimal ,"
            )

    def labels(self, name: str) -> Labels:
        encoded = pc.dictionary_encode(self._texts(name).combine_chunks())
        return Labels(encoded.dictionary.to_pylist(), encoded.indices.to_numpy())

    def matches(self, name: str, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self._folded(name), pattern))

    def numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The column in float64, with NaN for a gap, and which cells hold something else."""
        column = self._columns[key_of(name)]
        if column.type != pa.string():
            return column.to_numpy(), abs(column.to_numpy()) > _LARGEST
        texts = self._folded(name)
        mark = self._format.decimal or self._shown_mark(name) or self._usual_mark
        digits = _where(pc.match_substring_regex(texts, _number_pattern(mark)), texts)
        for old, new in ("," if mark == "." else ".", ""), (" ", ""), ("'", ""), (",", "."):
            digits = pc.replace_substring(digits, old, new)
        values = pc.cast(digits, pa.float64()).to_numpy()
        return values, ~(abs(values) <= _LARGEST) & ~pc.is_in(texts, _NO_NUMBER).to_numpy()

    def dates(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """As `numbers`, in days since 1970, for ISO 8601 dates. The time of day is passed over."""
        texts = self._texts(name)
        days = pc.utf8_slice_codeunits(_where(pc.match_substring_regex(texts, _DATE), texts), 0, 10)
        seconds = pc.cast(pc.strptime(days, "%Y-%m-%d", "s", error_is_null=True), pa.int64())
        values = seconds.to_numpy() / 86_400
        return values, np.isnan(values) & ~pc.is_in(self._folded(name), _NO_NUMBER).to_numpy()
