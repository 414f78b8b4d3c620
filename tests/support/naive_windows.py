"""The rules of the windows, stated as plainly as possible, and logs that strain them."""

import random
from datetime import datetime

from fraudstream_schemas.events import KINDS, OUTCOMES
from tests.support.rows import payment

AMOUNTS, DAY = [0, 0.25, 1, 10, 10, 30, 30.25, 999.5, -10], 86_400


def kind_of(row):
    kind = row.get("kind") or "purchase"
    return "refund" if kind in ("purchase", "preauthorisation") and row["amount"] < 0 else kind


def seconds_of(row):
    return datetime.fromisoformat(row["event_time"]).timestamp()


def earlier_attempts(log):
    """Yields the index of each record that is no repeat, with the earlier payments and the earlier declined attempts.

    A payment has the amount that is left of it once the record itself has been taken into account.
    """
    attempts, naming, seen = [], {}, set()
    for index, row in enumerate(log):
        if (row["card_id"], row["transaction_id"]) in seen:
            continue
        seen.add((row["card_id"], row["transaction_id"]))
        if row.get("outcome") != "declined" and row.get("original_id") != row["transaction_id"]:
            naming.setdefault((row["card_id"], row.get("original_id")), []).append(row)

        payments = []
        for each in attempts:
            names_it = naming.get((each["card_id"], each["transaction_id"]), [])
            reversals = [abs(other["amount"]) or each["amount"] for other in names_it if kind_of(other) == "reversal"]
            replaced = kind_of(each) == "preauthorisation" and any(kind_of(other) == "purchase" for other in names_it)
            if (
                each.get("outcome") != "declined"
                and not replaced
                and not (reversals and sum(reversals) >= each["amount"])
            ):
                payments.append(each | {"amount": each["amount"] - sum(reversals)} if reversals else each)
        yield index, payments, [each for each in attempts if each.get("outcome") == "declined"]
        if kind_of(row) in ("purchase", "preauthorisation"):
            attempts.append(row | {"seconds": seconds_of(row)})


def messy_log(seed, length, steps, delays, cards=3, with_kinds=True, **fields):
    """Returns records of every kind, with ties, late records and repeats. `fields` lists the values of other fields."""
    rng, log, clock = random.Random(seed), [], 0
    owners = [f"c-{rng.randrange(cards)}" for _ in range(length + 5)]
    for number in range(length):
        clock += rng.choice(steps)
        row = payment(number, clock - rng.choice(delays), rng.choice(AMOUNTS), owners[number])
        row |= {name: rng.choice(values) for name, values in fields.items()}
        if with_kinds:
            row["kind"] = rng.choice([None, "preauthorisation", *KINDS])
            row["outcome"] = rng.choice([None, None, None, *OUTCOMES])
        if with_kinds and rng.random() < (0.9 if row["kind"] == "reversal" else 0.3):
            # It may name itself, a record that is still to come, one that never comes, or one of another card.
            named = rng.choice([rng.randrange(number + 1), max(0, number + rng.randint(-4, 4))])
            row["original_id"] = str(named)
            if rng.random() < 0.9:
                row["card_id"] = owners[number] = owners[named]
        log.append(row)
        if rng.random() < 0.15:
            log.append(rng.choice([each for each in log[-20:] if seconds_of(each) > seconds_of(row) - 5 * DAY]))
    return log
