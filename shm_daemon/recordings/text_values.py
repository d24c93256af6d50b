"""The numbers of a text table: parsed once, and then read from a temporary binary file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import simdjson

from shm_daemon.common.table_cells import (
    WHITESPACE,
    is_comment,
    is_missing,
    is_number,
    is_numeric,
    parse_cell,
    split_line,
)
from shm_daemon.common.table_sniffer import TableLayout
from shm_daemon.common.text_encoding import open_text
from shm_daemon.errors import InputError
from shm_daemon.recordings.columns import Column
from shm_daemon.records.arrays import Array

MAX_LINE_LENGTH = 1 << 16
"""In characters: 64 for each of 1024 channels."""
CHUNK_LENGTH = 1 << 17
"""In characters. Large enough to hide the overhead of a call to `numpy.loadtxt`."""

_MIN_BISECTION_LINES = 256
"""An irregular chunk of at most this many lines is parsed cell by cell. Empirical."""
_ROW_END = -7e37
"""Stands for a line break in a flat array of numbers."""
_MAX_READ_VALUES = 1 << 18
"""Of one read from the temporary file: small enough for the CPU cache."""


def read_line(file: TextIO) -> str:
    """Read to the end of the current line, which must be within `MAX_LINE_LENGTH`."""
    line = file.readline(MAX_LINE_LENGTH + 1)
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"a line has over {MAX_LINE_LENGTH} characters; a sample is a row")
    return line


def parse_rows(path: Path, layout: TableLayout, columns: Sequence[Column]) -> Iterator[Array]:
    """Yield the values of `columns` in the text file `path`, as float64 [row, column]."""
    parser = RowParser(layout, columns)
    with open_text(path) as file:
        for _ in range(layout.data_start):
            file.readline()
        while text := file.read(CHUNK_LENGTH) + read_line(file):
            yield parser.parse_chunk(text)


class RowParser:
    """Parses consecutive chunks of a table's lines.

    simdjson or `numpy.loadtxt` parses runs of complete rows. Lines with missing values, comments or
    errors are parsed cell by cell. A data row's first requested cell is numeric or missing.
    """

    def __init__(self, layout: TableLayout, columns: Sequence[Column]) -> None:
        self._layout = layout
        self._indices = [column.index for column in columns]
        self._converters: dict[int | str, Callable[[str], float]] = {
            column.index: _parse_regular_cell
            for column in columns
            if column.has_timestamps or np.isnan(column.preview).all()
        }
        self._is_json_like = not self._converters
        self._header_rows = [split_line(line, layout.delimiter) for line in layout.preamble]
        self.line_number = layout.data_start
        """Of the last parsed line, from 1."""
        # A line that is not data starts the footer. It is an error only if data follows it.
        self._footer_error: InputError | None = None

    def parse_chunk(self, text: str) -> Array:
        """Return the data in `text` as [row, column].

        An irregular chunk is bisected, so that one irregular line slows only its neighbours.
        """
        if not self._footer_error:
            with suppress(ValueError):
                return self._parse_regular_lines(text)
        midpoint = text.rfind("\n", 0, len(text) // 2) + 1
        if midpoint and text.count("\n") > _MIN_BISECTION_LINES:
            halves = text[:midpoint], text[midpoint:]
            return np.concatenate([self.parse_chunk(half) for half in halves])
        lines = text.splitlines(keepends=True)
        rows = [row for line in lines if (row := self._parse_line(line)) is not None]
        return np.array(rows).reshape(len(rows), len(self._indices))

    def _parse_regular_lines(self, text: str) -> Array:
        """Return [row, column], or raise `ValueError` if a line is not a row of numbers."""
        delimiter, row_length = self._layout.delimiter, self._layout.row_length
        if text.isspace():
            raise ValueError("there are no rows")
        if self._layout.decimal_comma:
            if delimiter == "," or "." in text:
                raise ValueError("the numbers are quoted or grouped")
            text = text.replace(",", ".")
        if (
            self._is_json_like
            and (table := _parse_as_json(text, delimiter, row_length)) is not None
        ):
            self.line_number += len(table)
            return table[:, self._indices]
        lines = text.split("\n")
        # With `usecols`, loadtxt would overlook a row with too many cells.
        has_all_columns = self._indices == list(range(row_length))
        is_countable = not has_all_columns and delimiter != WHITESPACE
        if is_countable and text.count(delimiter) > (len(lines) - 1) * (row_length - 1):
            raise ValueError("a row has too many cells")
        rows: Array = np.loadtxt(
            lines,
            comments=None,
            delimiter=None if delimiter == WHITESPACE else delimiter,
            usecols=None if has_all_columns else self._indices,
            converters=self._converters or None,
            ndmin=2,
            quotechar='"',
        )
        if rows.shape[1] != len(self._indices):
            raise ValueError("the rows have another number of cells")
        self.line_number += len(lines) - 1
        self._is_json_like = False  # so that the other chunks are not parsed twice
        return rows

    def _parse_line(self, line: str) -> list[float] | None:
        """Return the values in `line`, or None if it is not a data row."""
        self.line_number += 1
        delimiter, row_length = self._layout.delimiter, self._layout.row_length
        cells = split_line(line.rstrip("\x1a"), delimiter)  # DOS's end-of-file mark
        if not any(cells) or is_comment(line, delimiter):
            return None
        if cells in self._header_rows and not all(map(is_numeric, cells)):
            return None
        key_index = self._indices[0]
        key_cell = cells[key_index] if key_index < len(cells) else None
        if key_cell is None or not (is_numeric(key_cell) or is_missing(key_cell)):
            self._footer_error = self._footer_error or (
                self._make_cell_error(key_cell, key_index)
                if key_cell is not None and len(cells) == row_length
                else InputError(f"line {self.line_number} is not samples: {line.strip()[:60]!r}")
            )
            return None
        if self._footer_error:
            raise self._footer_error
        is_short = len(cells) <= max(self._indices)
        if is_short and not line.endswith("\n"):
            return None  # the logger was stopped in mid-line
        if is_short or any(map(is_number, cells[row_length:])):
            raise InputError(
                f"line {self.line_number} has {len(cells)} cells, and not {row_length}"
            )
        return [self._parse_cell(cells[index], index) for index in self._indices]

    def _parse_cell(self, cell: str, index: int) -> float:
        try:
            return parse_cell(cell, self._layout.decimal_comma)
        except ValueError:
            raise self._make_cell_error(cell, index) from None

    def _make_cell_error(self, cell: str, index: int) -> InputError:
        return InputError(
            f"line {self.line_number}, cell {index + 1}: {cell[:40]!r} is not a number"
        )


def _parse_as_json(text: str, delimiter: str, row_length: int) -> Array | None:
    """Return [row, cell] of the lines in `text`; None unless each has `row_length` JSON numbers.

    simdjson converts numbers several times faster than `numpy.loadtxt`, and as exactly.
    """
    if "[" in text or "+-" in text or (delimiter != "," and "," in text):
        return None
    numbers = text.removesuffix("\n").replace(delimiter, ",")
    numbers = numbers.replace("\n", f",{_ROW_END},").replace(",+", ",").removeprefix("+")
    try:
        array: Any = simdjson.Parser().parse(f"[{numbers},{_ROW_END}]".encode())
        table = np.frombuffer(array.as_buffer(of_type="d")).reshape(-1, row_length + 1)
    except ValueError, TypeError, RuntimeError:
        return None
    is_row_end = table == _ROW_END
    is_regular = is_row_end[:, -1].all() and np.count_nonzero(is_row_end) == len(table)
    return table[:, :-1] if is_regular else None


def _parse_regular_cell(cell: str) -> float:
    """Parse a timestamp or a missing value for `numpy.loadtxt`, which gets decimal points."""
    return parse_cell(cell.strip(), decimal_comma=False)


class ValueSpool:
    """A table's values in a temporary file, which is deleted with this object.

    An infinite value marks an input over its range. It is read as the column's extreme finite
    value, so that limits and the test for clipping see a clipped sample.
    """

    def __init__(self, chunks: Iterable[Array], columns: Sequence[Column], has_times: bool) -> None:
        """Store `chunks` [row, column], which have the values of `columns`.

        If one of these `has_times`, last rows without any value belong to other, longer columns.
        """
        self._positions = {column.index: position for position, column in enumerate(columns)}
        descriptor, name = tempfile.mkstemp(prefix="shm-table-")
        self._path = Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        self.row_count = self.over_range_count = 0
        has_values, filled_count = np.zeros(len(columns), bool), 0
        with os.fdopen(descriptor, "wb") as file:
            for rows in chunks:
                file.write(np.ascontiguousarray(rows).data)
                self.row_count += len(rows)
                if len(rows) and np.isfinite(rows).all():
                    has_values[:], filled_count = True, self.row_count
                    continue
                is_value = ~np.isnan(rows)
                has_values |= is_value.any(axis=0)
                self.over_range_count += int(np.isinf(rows).sum())
                if (filled_rows := np.flatnonzero(is_value.any(axis=1))).size:
                    filled_count = self.row_count - len(rows) + int(filled_rows[-1]) + 1
            if has_times:
                self.row_count = filled_count
                file.truncate(filled_count * len(columns) * np.dtype(float).itemsize)
        self.all_nan_indices = {column.index for column in compress(columns, ~has_values)}
        self._limits = self._find_finite_limits() if self.over_range_count else None

    @property
    def notes(self) -> tuple[str, ...]:
        """For `Recording.notes`."""
        note = f"{self.over_range_count} samples are over range (∞), and are read as clipped"
        return (note,) if self.over_range_count else ()

    def read_columns(self, indices: list[int], length: int) -> Iterator[Array]:
        """Yield [column, row] of the columns with `indices`, at most `length` rows at a time."""
        positions = [self._positions[index] for index in indices]
        is_range = positions == list(range(positions[0], positions[-1] + 1))
        selection = slice(positions[0], positions[-1] + 1) if is_range else positions
        for rows in self._read_rows(length):
            yield (np.clip(rows, *self._limits) if self._limits else rows).T[selection]

    def _read_rows(self, length: int) -> Iterator[Array]:
        column_count = len(self._positions)
        value_count = min(length, _MAX_READ_VALUES // column_count + 1) * column_count
        with self._path.open("rb") as file:
            while (values := np.fromfile(file, count=value_count)).size:
                yield values.reshape(-1, column_count)

    def _find_finite_limits(self) -> tuple[Array, Array]:
        """Return each column's minimum and maximum finite value; NaN if it has none."""
        minimum = maximum = np.full(len(self._positions), np.nan)
        for rows in self._read_rows(_MAX_READ_VALUES):
            rows[np.isinf(rows)] = np.nan
            minimum = np.fmin(minimum, np.fmin.reduce(rows))
            maximum = np.fmax(maximum, np.fmax.reduce(rows))
        return minimum, maximum
