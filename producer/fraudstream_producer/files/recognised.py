"""Judges by their values the columns whose names may mean a kind, an outcome or a label, or may mean something else."""

import pyarrow as pa

from fraudstream_core.mapping.cells import Cells, RowErrors, read_labels
from fraudstream_core.mapping.kinds import read_choice
from fraudstream_core.mapping.layouts import Layout, is_alias, match_columns, name_key
from fraudstream_core.mapping.source import Source
from fraudstream_producer.files.config import FileFormat

_CHARGEBACK_NAMES = "cbk has_cbk is_cbk chargeback has_chargeback is_chargeback"


class ChoiceColumn:
    """A column of kinds or outcomes. One with a name such as `status` counts only if all of its values are known."""

    def __init__(self, field: str, header: str, layout: Layout, config: FileFormat) -> None:
        self._field, self._config = field, config
        is_named = field in config.columns or field in config.values or name_key(header) == field
        self.is_certain = is_named or (field == "kind" and "original_id" in layout.fields)
        self._first_unknown, self._matters = "", False

    @property
    def is_used(self) -> bool:
        return self.is_certain or not self._first_unknown

    def read(self, cells: Cells) -> pa.Array:
        choices, unknown = read_choice(self._field, cells, self._config)
        if unknown.any() and not self._first_unknown:
            self._first_unknown = cells.describe_first(unknown, f"is no {self._field} that is known")
        self._matters |= not {None, "purchase", "approved"}.issuperset(choices.unique().to_pylist())
        return choices

    def warning(self) -> str | None:
        """Describes the unknown values, unless they were rejected or the column plainly means something else."""
        if not (self._first_unknown and self._matters) or self._field in (*self._config.columns, *self._config.values):
            return None
        rows = "Such rows" if self.is_used else "So the file's rows"
        return (
            f"{self._first_unknown}. {rows} have no {self._field}. Say what each value means with "
            f"--value {self._field}:VALUE=MEANING, or leave the field out with --column {self._field}=."
        )


def chargeback_column(source: Source, config: FileFormat) -> dict[str, str]:
    """Returns the mapping for a column such as `CBK`, if it says yes or no and the file has no other labels."""
    ignored = set(map(name_key, config.ignore))
    found = (at for at, header in enumerate(source.headers) if is_alias(header, _CHARGEBACK_NAMES))
    if (
        (index := next(found, None)) is None
        or name_key(source.headers[index]) in ignored
        or "is_fraud" in config.columns
    ):
        return {}
    layout = match_columns(source.name, source.headers, config.columns, config.ignore, required=())
    if "is_fraud" in layout.fields or index in layout.indices:
        return {}
    for block in source.blocks():
        read_labels(Cells("", index, block.columns[index], errors := RowErrors(len(block.rows))))
        if errors.bad.any():
            return {}
    return {"is_fraud": source.headers[index]}
