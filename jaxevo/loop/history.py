"""The reports of every generation, in columns that grow."""

import numpy as np

type Columns = dict[str, np.ndarray]


class History:
    """Columns of one length. Their capacity doubles, so appending takes amortized constant time."""

    def __init__(self) -> None:
        self._columns: Columns = {}
        self.row_count = self._capacity = 0
        self.saved_row_count = 0  # the leading rows that have not changed since the last save

    def truncate(self, row_count: int) -> None:
        self.row_count = min(self.row_count, row_count)

    def extend(self, rows: Columns) -> None:
        """Append rows. A column that they lack, or that is new, has NaN for its missing values."""
        start = self.row_count
        end = start + max(map(len, rows.values()), default=0)
        if end > self._capacity:
            self._capacity = max(end, 2 * self._capacity)
            for name, column in self._columns.items():
                self._allocate_column(name, column.dtype, column[:start])
        for name, values in rows.items():
            if name not in self._columns:
                self._allocate_column(name, values.dtype, _get_missing_value(values))
            elif values.dtype.itemsize > self._columns[name].dtype.itemsize:
                self._allocate_column(name, values.dtype, self._columns[name][:start])
        for name, column in self._columns.items():
            column[start:end] = rows.get(name, _get_missing_value(column))
        self.row_count = end

    def set_latest(self, name: str, value: float) -> None:
        """Set one value of the latest row."""
        if name in self._columns:
            self._columns[name][self.row_count - 1] = value
            self.saved_row_count = min(self.saved_row_count, self.row_count - 1)

    def clear_columns(self, names: set[str]) -> None:
        for name in names & self._columns.keys():
            self._columns[name][: self.row_count] = _get_missing_value(self._columns[name])
            self.saved_row_count = 0

    def get_columns(self) -> Columns:
        """Read-only views of the rows so far, which later rows do not change."""
        views = {name: column[: self.row_count] for name, column in self._columns.items()}
        for view in views.values():
            view.flags.writeable = False
        return views

    def _allocate_column(self, name: str, dtype: np.dtype, values: np.ndarray | float) -> None:
        self._columns[name] = np.empty(self._capacity, dtype)
        self._columns[name][: self.row_count] = values


def _get_missing_value(column: np.ndarray) -> float:
    return np.nan if column.dtype.kind == "f" else 0
