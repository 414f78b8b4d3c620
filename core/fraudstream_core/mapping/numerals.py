"""Numbers as people write them: `$1,234.50`, `1.234,5`, `(12.00)`."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, as_text, matches, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.currencies import CURRENCY
from fraudstream_core.mapping.source import Block, Source
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.limits import MAX_AMOUNT

LIMITS = {"amount": MAX_AMOUNT, "lat": 90, "lon": 180}
_SPACE = r"[\s\p{Zs}]"
_MARKS = {"point": (r"\.", ","), "comma": (",", r"\.")}
_NUMERAL = r"^[-+(]?[\d.,][\d.,' ]*([eE][-+]?\d+)?[-)]?$"
# The mark could as well stand between thousands.
_EITHER = r"^[-+(]?[1-9]\d{0,2}[.,]\d{3}[-)]?$"
DECIMAL_FLAGS = "--decimal point or --decimal comma"


class Numerals:
    """Each column keeps the decimal mark that its values show, or else the one that its neighbours show."""

    def __init__(self, source: Source, decimal: str | None, places: Sequence[int]) -> None:
        self._source, self._decimal, self._places = source, decimal, places
        self._marks: dict[int, str] = {}

    def read(self, cells: Cells, block: Block, is_money: bool = False) -> tuple[Array, Array]:
        """The values, NaN where there is none, and which cells hold something else."""
        nothing = np.zeros(len(cells.values), bool)
        # Through its shortest text, or 49.38 in single precision would be 49.380001.
        if pa.types.is_decimal(cells.values.type) or (is_money and pa.types.is_float32(cells.values.type)):
            return _floats(cells.texts), nothing
        if cells.is_number or (pa.types.is_boolean(cells.values.type) and not is_money):
            return _floats(cells.values), nothing
        mark = self._decimal or self._marks.get(cells.place)
        if mark == "point" or not matches(cells.filled, "[.,]").any():
            try:
                return _floats(cells.values if pa.types.is_string(cells.values.type) else cells.filled), nothing
            except pa.ArrowInvalid:
                pass
        if not matches(cells.filled, r"^\D{0,8}\d").any():
            return np.full(len(nothing), np.nan), present(cells.filled)
        bare = _bare(cells.filled, is_money)
        values = _parse(bare, mark or self._settle(cells, bare, block))
        return values, present(cells.filled) & np.isnan(values)

    def _settle(self, cells: Cells, bare: pa.Array, block: Block) -> str:
        mark = _shown_by([bare])
        if not mark and (doubtful := matches(bare, _EITHER)).any():
            own = (_bare(as_text(each.columns[cells.place]), True) for each in self._source.blocks())
            neighbours = (_bare(as_text(block.columns[place]), False) for place in self._places)
            usual = self._source.point_is_usual and not matches(bare.filter(doubtful), ",").any()
            if not (mark := _shown_by(own) or ("point" if usual else _shown_by(neighbours))):
                raise cells.ambiguity(doubtful, "may have decimals or thousands", DECIMAL_FLAGS)
        if mark:
            self._marks[cells.place] = mark
        return mark or "point"


def read_number(field: str, cells: Cells, block: Block, numerals: Numerals, form: FieldMapping) -> Array:
    """The values of one of the fields in `LIMITS`, and NaN for an empty cell."""
    values, strays = numerals.read(cells, block, is_money=field == "amount")
    if strays.any():
        marked = strays & matches(cells.texts, r"^[^\w]?\d*[.,][\d.,]+$")
        cells.refuse(marked, "is not a number with the column's decimal mark", DECIMAL_FLAGS)
        cells.refuse(strays, "is not a number")
    if field == "amount" and form.minor_units:
        cells.refuse(values > np.floor(values), "is not a whole number of minor units", "--minor-units 0")
        values = values / 10**form.minor_units
    cells.refuse(np.abs(values) > LIMITS[field], f"is outside -{LIMITS[field]:,.0f} to {LIMITS[field]:,.0f}")
    return values


def _floats(values: pa.Array) -> Array:
    return to_numpy(values.cast(pa.float64(), safe=False))


def _bare(texts: pa.Array, is_money: bool) -> pa.Array:
    """Without a currency, and with plain signs and spaces. Elsewhere than in an amount, `ABC123` is no number."""
    unit = CURRENCY if is_money else r"(?:[A-Z]{0,2}\p{Sc}|%)"
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        for odd, plain in ((r"[\x{2212}\x{2013}]", "-"), (r"\x{2019}", "'"), (_SPACE, " ")):
            texts = pc.replace_substring_regex(texts, odd, plain)
    if matches(texts, unit).any():
        texts = pc.replace_substring_regex(texts, f"^([-+(]?) ?{unit} ?| ?{unit} ?([-+)]?)$", r"\1\2")
    if matches(texts, "[ +]").any():
        texts = pc.replace_substring_regex(texts, r"^([-+(]) | ([-)])$| ?\+$", r"\1\2")
    return pc.if_else(matches(texts, _NUMERAL), texts, None)


def _pattern(mark: str) -> str:
    decimal, thousands = _MARKS[mark]
    # Groups of two are India's lakhs and crores.
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}' ]\d{{2,3}})*[{thousands}' ]\d{{3}})"
    body = rf"({whole}({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?"
    return rf"^([-+]?{body}|{body}-|\({body}\))$"


def _shown_by(columns: Iterable[pa.Array]) -> str | None:
    """The mark of the first value that can be read in one way only."""
    for bare in columns:
        point, comma = matches(bare, _pattern("point")), matches(bare, _pattern("comma"))
        if (telling := point != comma).any():
            return "point" if point[np.argmax(telling)] else "comma"
    return None


def _parse(bare: pa.Array, mark: str) -> Array:
    bare = pc.if_else(matches(bare, _pattern(mark)), bare, None)
    digits = pc.replace_substring_regex(bare, f"[{_MARKS[mark][1]}' ()]|-$", "")
    values = _floats(pc.replace_substring(digits, ",", "."))
    return np.where(matches(bare, "[-)]$"), -values, values)
