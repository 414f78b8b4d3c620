"""The limits on one record. A record that exceeds one becomes a dead letter."""

from fraudstream_schemas.time import DAY_MS, MINUTE_MS

MAX_RECORD_BYTES = 256 * 1024
MAX_NESTING = 500
MAX_TEXT_LENGTH = 256
MAX_ATTRIBUTES = 1_000
# The text attributes of one payment, and the bytes of their names and values.
MAX_TEXTS, MAX_TEXT_BYTES = 100, 32 * 1024
# A card's whole history then sums within 64 bits, in thousandths.
MAX_AMOUNT = 1e11
# Local time sent without its zone runs up to 14 hours ahead.
MAX_AHEAD_MS = DAY_MS
# The year 3000. Any time up to it can still be written as a date, with a delay added.
LAST_TIME_MS = 376_200 * DAY_MS

# How far the clocks of two healthy machines may differ.
CLOCK_SKEW_MS = 5 * MINUTE_MS
