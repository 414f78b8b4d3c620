"""The `[files]` settings: the field mapping, and the options that only a file needs."""

from pydantic import field_validator

from fraudstream_core.mapping.config import FieldMapping


class FileFormat(FieldMapping):
    sheet: str | None = None
    encoding: str = "utf-8"
    skip_bad_rows: bool = False

    def over(self, mapping: FieldMapping) -> "FileFormat":
        """Returns these settings, with the shared mapping's values for whatever they leave unset."""
        given = self.model_dump(exclude_unset=True) | {"columns": mapping.columns | self.columns}
        given["values"] = mapping.values | {
            field: mapping.values.get(field, {}) | meanings for field, meanings in self.values.items()
        }
        return FileFormat.model_validate(mapping.model_dump() | given)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; write one like cp1252 or utf-16") from None
        return encoding
