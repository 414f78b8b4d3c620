"""Parses numbers as people write them: `$1,234.50`, `1.234,5`, `(12.00)`."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, as_text, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.source import Block, Source
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.limits import MAX_AMOUNT

LIMITS = {"amount": MAX_AMOUNT, "lat": 90, "lon": 180}
_SPACE = r"[\s\p{Zs}]"
_MARKS = {"point": (r"\.", ","), "comma": (",", r"\.")}
_NUMERAL = r"^[-+(]?[\d.,][\d.,' ]*([eE][-+]?\d+)?[-)]?$"
# A number such as 1.234, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS = r"^[-+(]?[1-9]\d{0,2}[.,]\d{3}[-)]?$"
DECIMAL_FLAGS = "--decimal point or --decimal comma"

# The currencies that may stand beside an amount: ISO 4217, without the codes for metals and tests.
_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF CLF CLP
CNY COP CRC CUC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HTG HUF IDR
ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP
MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG
SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VED VES VND VUV WST
XAF XCD XCG XOF XPF YER ZAR ZMW ZWG
"""
_WITHDRAWN = "BYR EEK HRK LTL LVL MRO RUR SKK SLL STD VEF ZMK ZWL"
_CUSTOMARY = r"CNH NIS NTD RMB Fr\.? Ft Kč kr\.? lei RM Rp Rs\.? zł"
# A cent sign would change the amount.
_SYMBOL = r"[A-Z]{0,2}[^\P{Sc}¢￠]"
CURRENCY = f"(?:{'|'.join([_SYMBOL, *f'{_CODES} {_WITHDRAWN} {_CUSTOMARY}'.split()])})"


class NumberParser:
    """Parses numeric columns. Each one's decimal mark is inferred from its values, or else from the other columns."""

    def __init__(self, source: Source, decimal: str | None, indices: Sequence[int]) -> None:
        self._source, self._decimal, self._indices = source, decimal, indices
        self._marks: dict[int, str] = {}

    def read(self, cells: Cells, block: Block, is_money: bool = False) -> tuple[Array, Array]:
        """Returns the values, with NaN where there is none, and which cells hold something that is not a number."""
        no_rows = np.zeros(len(cells.values), bool)
        # Through its shortest text, or 49.38 in single precision would be 49.380001.
        if pa.types.is_decimal(cells.values.type) or (is_money and pa.types.is_float32(cells.values.type)):
            return _floats(cells.texts), no_rows
        if cells.is_number or (pa.types.is_boolean(cells.values.type) and not is_money):
            return _floats(cells.values), no_rows
        mark = self._decimal or self._marks.get(cells.index)
        if mark == "point" or not matches(cells.filled, "[.,]").any():
            try:
                return _floats(cells.values if pa.types.is_string(cells.values.type) else cells.filled), no_rows
            except pa.ArrowInvalid:
                pass
        if not matches(cells.filled, r"^\D{0,8}\d").any():
            return np.full(len(no_rows), np.nan), present(cells.filled)
        stripped = _strip_units(cells.filled, is_money)
        values = _parse(stripped, mark or self._infer_mark(cells, stripped, block))
        return values, present(cells.filled) & np.isnan(values)

    def _infer_mark(self, cells: Cells, stripped: pa.Array, block: Block) -> str:
        mark = _first_clear_mark([stripped])
        if not mark and (ambiguous := matches(stripped, _AMBIGUOUS)).any():
            own = (_strip_units(as_text(each.columns[cells.index]), True) for each in self._source.blocks())
            neighbours = (_strip_units(as_text(block.columns[index]), False) for index in self._indices)
            usual = self._source.point_is_usual and not matches(stripped.filter(ambiguous), ",").any()
            if not (mark := _first_clear_mark(own) or ("point" if usual else _first_clear_mark(neighbours))):
                raise cells.ambiguity(ambiguous, "may have decimals or thousands", DECIMAL_FLAGS)
        if mark:
            self._marks[cells.index] = mark
        return mark or "point"


def read_number(field: str, cells: Cells, block: Block, parser: NumberParser, config: FieldMapping) -> Array:
    """Parses one of the fields in `LIMITS`, and rejects bad values. An empty cell gives NaN."""
    values, invalid = parser.read(cells, block, is_money=field == "amount")
    if invalid.any():
        marked = invalid & matches(cells.texts, r"^[^\w]?\d*[.,][\d.,]+$")
        cells.reject(marked, "is not a number with the column's decimal mark", DECIMAL_FLAGS)
        cells.reject(invalid, "is not a number")
    if field == "amount" and config.minor_units:
        cells.reject(values > np.floor(values), "is not a whole number of minor units", "--minor-units 0")
        values = values / 10**config.minor_units
    cells.reject(np.abs(values) > LIMITS[field], f"is outside -{LIMITS[field]:,.0f} to {LIMITS[field]:,.0f}")
    return values


def read_attribute(cells: Cells, block: Block, parser: NumberParser) -> tuple[Array, Array]:
    """Returns an attribute's values, with yes and no as 1 and 0, and which cells hold neither those nor a number."""
    values, invalid = parser.read(cells, block)
    if invalid.any():
        answers = pc.index_in(pc.ascii_lower(cells.filled), pa.array(("false", "true", "no", "yes")))
        values = np.where(present(answers), to_numpy(answers.fill_null(0)) % 2, values)
        invalid = invalid & ~present(answers)
    return values, invalid | np.isinf(values)


def _floats(values: pa.Array) -> Array:
    return to_numpy(values.cast(pa.float64(), safe=False))


def _strip_units(texts: pa.Array, is_money: bool) -> pa.Array:
    """Removes currencies from money, and only symbols from other values. A text that is no numeral becomes null."""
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


def _first_clear_mark(columns: Iterable[pa.Array]) -> str | None:
    """Returns the decimal mark of the first value that can be read in one way only."""
    for stripped in columns:
        point, comma = matches(stripped, _pattern("point")), matches(stripped, _pattern("comma"))
        if (decisive := point != comma).any():
            return "point" if point[np.argmax(decisive)] else "comma"
    return None


def _parse(stripped: pa.Array, mark: str) -> Array:
    stripped = pc.if_else(matches(stripped, _pattern(mark)), stripped, None)
    digits = pc.replace_substring_regex(stripped, f"[{_MARKS[mark][1]}' ()]|-$", "")
    values = _floats(pc.replace_substring(digits, ",", "."))
    return np.where(matches(stripped, "[-)]$"), -values, values)
