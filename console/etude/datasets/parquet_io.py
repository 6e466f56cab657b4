"""Reads episodes from Parquet tables in batches, and decodes each batch once if the episodes are read in order."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from etude.datasets.git_lfs import reject_lfs_pointer
from etude_core.errors import EtudeError


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        reject_lfs_pointer(path)
        raise EtudeError(f"{path} is truncated, damaged or not a table ({str(error).splitlines()[0]}).") from error


@contextmanager
def open_table(path: Path) -> Iterator[parquet.ParquetFile]:
    """Yield the table at `path`. A read error in the block becomes an `EtudeError`."""
    with _convert_read_errors(path), parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16) as table:
        yield table


def convert_column_to_array(column: pa.Array, path: Path) -> np.ndarray:
    """Convert `column` of the table `path` to float [rows, values], with NaN for a null."""
    try:
        return np.array(column.to_numpy(zero_copy_only=False).tolist(), float).reshape(len(column), -1)
    except (ValueError, TypeError) as error:
        raise EtudeError(f"{path} has a column whose rows differ in length, or are not numbers.") from error


@dataclass
class _Cursor:
    batches: Iterator[pa.RecordBatch]  # those after `batch`
    batch: pa.RecordBatch
    first_row: int  # of `batch`, in the table


class EpisodeTable:
    """An open table. `row_ranges` has each episode's runs of consecutive rows, by episode index."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.row_ranges: dict[int, list[range]] = defaultdict(list)
        self._cursors: dict[tuple[str, ...], _Cursor] = {}  # by column names
        with _convert_read_errors(path):
            self._file = parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16)
            if "episode_index" not in self._file.schema_arrow.names:
                raise EtudeError(f"{path} has no column episode_index.")
            group_sizes = (self._file.metadata.row_group(index).num_rows for index in range(self._file.num_row_groups))
            self._group_offsets = list(itertools.accumulate(group_sizes, initial=0))
            row = 0
            for batch in self._file.iter_batches(columns=["episode_index"], use_threads=False):
                for episode_index, run in itertools.groupby(convert_column_to_array(batch[0], path)[:, 0].tolist()):
                    row_count = sum(1 for _ in run)
                    self.row_ranges[episode_index].append(range(row, row + row_count))
                    row += row_count

    def count_rows(self, episode_index: int) -> int:
        """Return the number of rows of `episode_index`."""
        return sum(map(len, self.row_ranges.get(episode_index, [])))

    def _seek_to_row(self, row: int, columns: tuple[str, ...], batch_size: int) -> _Cursor:
        cursor = self._cursors.get(columns)
        if cursor and row >= cursor.first_row:
            while row >= cursor.first_row + len(cursor.batch) and (batch := next(cursor.batches, None)) is not None:
                cursor.first_row += len(cursor.batch)
                cursor.batch = batch
            if row < cursor.first_row + len(cursor.batch):
                return cursor
        group_index = bisect.bisect_right(self._group_offsets, row) - 1
        batches = self._file.iter_batches(batch_size, [group_index], [*columns, "episode_index"], use_threads=False)
        first_row = self._group_offsets[group_index]
        for batch in batches:
            if row < first_row + len(batch):
                self._cursors[columns] = _Cursor(batches, batch, first_row)
                return self._cursors[columns]
            first_row += len(batch)
        raise EtudeError(f"{self.path} is damaged: row {row} is missing from its row group.")

    def iter_batches(self, episode_index: int, columns: list[str], batch_size: int = 4096) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `episode_index` in batches of up to `batch_size`, with those of `columns` that exist."""
        for rows in self.row_ranges.get(episode_index, []):
            row = rows.start
            while row < rows.stop:
                with _convert_read_errors(self.path):
                    cursor = self._seek_to_row(row, tuple(columns), batch_size)
                batch = cursor.batch.slice(row - cursor.first_row, rows.stop - row)
                row += len(batch)
                yield batch
