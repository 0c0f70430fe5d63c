"""Reads a CSV, TSV or Parquet file with pyarrow, and gives its columns by name."""

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..optional import needing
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


def _is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _where(mask: Any, values: Any) -> Any:
    return pc.if_else(mask, values, pa.scalar(None, values.type))


class Table:
    """Every fault is a `ValueError`.

    The header is the line that holds most of the names `sought`. `decimal` is the decimal mark.
    With none, the cells must show it, or hold no other mark than `usual`.
    """

    def __init__(
        self,
        path: Path,
        sought: Sequence[str],
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        usual: str | None = None,
    ) -> None:
        self.path, self._first_row = path, 1
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                names, columns = self._read_parquet()
            else:
                names, columns = self._read_text(sought, separator, encoding or "utf-8")
        except UnicodeError:
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text: name its encoding, "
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
        self.decimal = decimal or self._decimal_mark(usual)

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

    def _read_text(
        self, sought: Sequence[str], separator: str | None, encoding: str
    ) -> tuple[list[str], list[Any]]:
        check_fits(self.path, self.path.stat().st_size, 8)
        wanted, headers = set(map(key_of, sought)), []
        with self.path.open(encoding=encoding) as file:
            for number, line in enumerate(
                islice(iter(lambda: file.readline(1 << 22), ""), _LINES_ABOVE)
            ):
                line, mark = line.lstrip("\ufeff"), separator or "\x1f"  # which parts nothing
                with suppress(csv.Error):
                    mark = separator or csv.Sniffer().sniff(line, ",;\t|").delimiter
                cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
                headers.append((len(wanted & {*map(key_of, cells)}), cells, mark, number))
        if not any(cell.strip() for header in headers for cell in header[1]):
            raise ValueError(f"{self.path} is empty")
        # A title has fewer words than the header, and so has a row of data.
        found, names, mark, above = max(headers, key=lambda x: (x[0], sum(map(_is_word, x[1]))))
        if not found:
            self.names, self._columns = names, {}
            self.check_has(sought)

        self._first_row, places = above + 2, [str(i) for i in range(len(names))]
        try:
            with self.path.open("rb") as raw:
                table = pyarrow.csv.read_csv(
                    raw,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,  # an error then has the number of its row
                        block_size=1 << 24,
                        skip_rows=above + 1,
                        column_names=places,
                        encoding=encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=mark,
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
        return names, [pc.utf8_trim_whitespace(column) for column in table.columns]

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

    def _decimal_mark(self, usual: str | None) -> str:
        """12,5 and 1.234,5 show a comma. 1,234 can be read in both ways."""
        votes, unclear = Counter[str](), {}
        for name in self.names:
            if self._columns[key_of(name)].type != pa.string():
                continue
            texts = self._folded(name)
            point, comma = (
                pc.match_substring_regex(texts, _number_pattern(mark)).to_numpy() for mark in ".,"
            )
            votes.update({".": (point & ~comma).sum(), ",": (comma & ~point).sum()})
            for mark in ".,":
                marked = point & comma & pc.match_substring(texts, mark).to_numpy()
                # A column in which every number has three decimals is the work of a program.
                regular = mark == "." and usual is None and marked.sum() == point.sum()
                if marked.any() and mark != usual and not regular:
                    unclear[mark] = self.cell(name, int(marked.argmax()))
        if votes.total():
            return max(".,", key=votes.__getitem__)
        if unclear:
            raise ValueError(
                f"{unclear.popitem()[1]}, which may have decimals or thousands: "
                "give --decimal . or --decimal ,"
            )
        return usual or "."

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
        digits = _where(pc.match_substring_regex(texts, _number_pattern(self.decimal)), texts)
        for old, new in ("," if self.decimal == "." else ".", ""), (" ", ""), ("'", ""), (",", "."):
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
