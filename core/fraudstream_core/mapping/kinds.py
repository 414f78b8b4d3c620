"""Reads a payment's kind and outcome from the words and codes that banks use, and the payment that it names."""

import re
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, RowErrors, present, read_texts
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import name_key
from fraudstream_schemas.columns import Array, to_numpy

# Without case, spaces or punctuation, and with `s` for the `z` of "authorize". The empty meaning says nothing.
_WORDS = {
    "kind": {
        "purchase": "purchase sale payment cardpayment pos pospurchase charge capture completion preauthcompletion "
        "withdrawal atm atmwithdrawal cashwithdrawal cashadvance auth authorisation kauf compra achat",
        "preauthorisation": "preauthorisation preauth preauthorise preauthorised authonly hold authorisationhold "
        "vorautorisierung preautorizacion préautorisation",
        "reversal": "reversal reverse authreversal authorisationreversal partialreversal void storno reverso",
        "refund": "refund partialrefund purchasereturn merchandisereturn creditvoucher gutschrift reembolso "
        "remboursement",
        "": "fee transfer adjustment unspecified unknown",
    },
    "outcome": {
        "approved": "approved approve approval partialapproval authorised accepted success successful succeeded "
        "captured completed settled posted cleared genehmigt aprobada aprovada",
        "declined": "declined decline issuerdeclined denied refused donothonor donothonour insufficientfunds "
        "abgelehnt rechazada recusada negada",
        "": "pending unspecified unknown",
    },
}
# These could mean something else, so they count only in a column that the mapping names. 0100 is ISO 8583's type.
_IF_NAMED = {
    "kind": {
        "purchase": "debit 0100 0110 0120 0200 0210 0220",
        "reversal": "cancel cancellation reversed voided 0400 0410 0420",
        "refund": "credit return refunded",
    },
    "outcome": {"approved": "a ok paid", "declined": "d rejected failed failure blocked"},
}
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_RESPONSE_CODE_HEADER = re.compile(r"^(auth[a-z]*|issuer|iso)?(resp(onse)?|action)(code|cd)?$|^rc$|(de|field)0?39$")
# ISO 8583's approvals: in full, with identification, in part, for a VIP, and of a check of the card.
_APPROVAL_CODES = ("00", "08", "10", "11", "85", "000")


def read_choice(field: str, cells: Cells, config: FieldMapping) -> tuple[pa.Array, Array]:
    """Returns each cell's `kind` or `outcome`, and which cells have an unknown value.

    Where the mapping names the column or its values, an unknown value is rejected.
    """
    own = replace(cells, errors=RowErrors(len(cells.values)))
    distinct = read_texts(own, is_id=False).dictionary_encode()
    given = {name_key(word) or word: meaning for word, meaning in config.values.get(field, {}).items()}
    named, header = bool(config.columns.get(field) or given), cells.header.lower()
    meanings = [
        given.get(name_key(word) or word, given.get("*", _meaning(field, header, word[:60], named)))
        for word in distinct.dictionary.to_pylist()
    ]
    filled = present(own.filled)
    unknown = filled & to_numpy(pa.array(meanings, pa.string()).take(distinct.indices).is_null())
    if named:
        cells.reject(unknown, f"is no {field} that is known", f"--value {field}:VALUE={'|'.join(_IF_NAMED[field])}")
    indices = pa.array(to_numpy(distinct.indices.fill_null(0)), mask=~filled)
    return pa.array([meaning or None for meaning in meanings], pa.string()).take(indices), unknown


def read_reference(field: str, cells: Cells, config: FieldMapping) -> pa.Array:
    """Returns each cell's `original_id` or `bin`. A bad cell is null, and rejected if the mapping names the column."""
    errors = cells.errors if config.columns.get(field) else RowErrors(len(cells.values))
    texts = read_texts(replace(cells, errors=errors), is_id=True)
    return pc.if_else(errors.bad, None, texts)


def is_response_code(header: str) -> bool:
    return bool(_RESPONSE_CODE_HEADER.search(name_key(header.rpartition(".")[2])))


@lru_cache(maxsize=4096)
def _meaning(field: str, header: str, value: str, named: bool) -> str | None:
    # A Protobuf enum's values begin with its name, as in `TRANSACTION_KIND_REFUND`.
    word = name_key(re.sub(r"^[A-Z_]*(KIND|TYPE|OUTCOME|STATUS|RESULT)_", "", value)).replace("authoriz", "authoris")
    if field == "outcome" and word in (*_YES, *_NO) and re.search("declin|approv|authori[sz]ed|success", header):
        return "declined" if (word in _YES) == ("declin" in header) else "approved"
    if field == "outcome" and named and is_response_code(header) and re.fullmatch(r"[a-z\d]?\d?\d", word):
        return "approved" if word.zfill(2) in _APPROVAL_CODES else "declined"
    word = word.zfill(4) if word.isdecimal() else word
    vocabulary = (*_WORDS[field].items(), *(_IF_NAMED[field].items() if named else ()))
    return next((meaning for meaning, words in vocabulary if word in words.split()), None)
