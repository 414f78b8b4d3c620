"""Chooses the entity features of a first model, and the windows that a retrained one gains."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from fraudstream_aggregator.features.definitions import MAX_ENTITIES, FeatureSet, LabelMeasure
from fraudstream_aggregator.features.entities import BUILT_IN, CARD, Entity
from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_retrainer.store.history import card_hashes
from fraudstream_retrainer.training.dataset import Dataset, Examples
from fraudstream_retrainer.training.discovery.candidates import HISTORY, Group, history_group, name_for, window_groups
from fraudstream_retrainer.training.discovery.columns import (
    Grouping,
    integer_codes,
    present_fields,
    text_columns,
    why_unusable,
)
from fraudstream_retrainer.training.discovery.screening import Screen
from fraudstream_retrainer.training.discovery.trial import FOLDS, Gain, Trial, folds_by_time
from fraudstream_retrainer.training.feature_selection import EXCLUDED, attribute_names, choose_inputs, is_named
from fraudstream_retrainer.training.trainer import MIN_FRAUDS, Trainer, validation_rows
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TRANSACTIONS, unpack_attributes
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.inputs import InputReader

# How many entities have their fraud history tried, and their windows, besides those that the user declared.
MAX_HISTORIES, MAX_WINDOWED = 16, 5
_GENUINE_ROWS = 50_000
_RECENT_MS = 28 * DAY_MS


@dataclass(frozen=True)
class _Bar:
    """The gain that a family of groups needs, and then each group. A gain is credited with `doubt` standard errors."""

    family: float
    group: float
    doubt: float

    def credited(self, gain: Gain) -> float:
        # Noise makes up for a small gain, but not for a loss.
        return gain.mean + min(self.doubt * gain.error, self.family)


# Entity features help on most real data, so a first model leaves them out only if it is clear that they do not. Windows
# must gain more, as they slow the workers. Retraining tries them again and again, so it asks for evidence instead.
_HISTORY_BAR = _Bar(family=0.002, group=0.0003, doubt=1.5)
_WINDOWS_BAR = _Bar(family=0.005, group=0.002, doubt=1)
_RETRAINING_BAR = _Bar(family=0.005, group=0.002, doubt=-1)


@dataclass
class Selection:
    """A trainer of the chosen features, its examples with those features, and why each column or group was left out."""

    trainer: Trainer
    examples: Examples
    left_out: dict[str, str] = field(default_factory=dict)


def select_features(trainer: Trainer, examples: Examples, declared: Iterable[str] = ()) -> Selection:
    """Adds to the trainer's features those of the declared entities and of others that it finds in the examples."""
    validation_rows(examples)
    sample, left_out = examples.sampled(_GENUINE_ROWS), dict[str, str]()
    entities = dict(trainer.features.entities)
    declared = [name for name in declared if not _is_excluded(trainer, name, entities[name])]
    histories, windowed = _discover(trainer, sample, entities, left_out) if trainer.policy.discover else ({}, [])
    if not trainer.history.label_delay_ms:
        left_out |= {str(history_group(name)): "it needs a label delay" for name in [*histories, *declared]}
        histories = {}
    else:
        histories |= dict.fromkeys(declared, True)
    fields = present_fields(sample.rows, "card_id", "outcome")
    groups = [history_group(name, is_key) for name, is_key in histories.items()]
    groups += [group for name in dict.fromkeys(declared + windowed) for group in window_groups(name, fields)]
    if not groups:
        return Selection(trainer, examples, left_out)

    candidates = _with_groups(trainer, groups, entities)
    examples = candidates.completed(examples)
    # A declared entity keeps its fraud history whatever the trial says, or its windows if it can have none.
    forced = {name for name in declared if name not in histories} if trainer.policy.discover else set(declared)
    optional = [
        each for each in groups if not (each.entity in forced or (each.entity in declared and each.kind == HISTORY))
    ]
    sample = examples.sampled(_GENUINE_ROWS)
    dropped = _try(candidates, sample, optional, retraining=False) if optional else {}
    chosen = _with_groups(trainer, (group for group in groups if group not in dropped), entities)
    return Selection(chosen, examples, left_out | {str(group): why for group, why in dropped.items()})


def add_windows(trainer: Trainer, examples: Examples) -> Trainer:
    """Adds the windows that help on the latest examples, though no worker computes them, for new kinds of fraud."""
    features, recent = trainer.features, examples[examples.times > examples.times[-1] - _RECENT_MS]
    if not trainer.policy.discover or min(recent.frauds, int((~recent.is_fraud).sum())) < MIN_FRAUDS:
        return trainer
    recent = recent.sampled(_GENUINE_ROWS)
    keys = (each.entity for each in features.label_features if each.measure is LabelMeasure.FRAUD_COUNT)
    entities = {name: features.entities[name] for name in (*BUILT_IN, *keys)}
    names = [name for name, each in entities.items() if _can_have_windows(each, recent)][:MAX_WINDOWED]
    fields = present_fields(recent.rows, "card_id", "outcome")
    groups = [each for name in names for each in window_groups(name, fields) if set(each.names) - set(features.names)]
    if groups:
        candidates = _with_groups(trainer, groups, features.entities)
        new = [replace(each, names=tuple(set(each.names) - set(features.names))) for each in groups]
        dropped = _try(candidates, candidates.completed(recent), new, retraining=True)
        trainer = _with_groups(trainer, (each for each, its in zip(groups, new, strict=True) if its not in dropped), {})
    return trainer


def _discover(
    trainer: Trainer, sample: Examples, entities: dict[str, Entity], left_out: dict[str, str]
) -> tuple[dict[str, bool], list[str]]:
    """Returns the entities whose fraud history to try, with whether each is a key, and those whose windows to try.

    It adds them to `entities`, and the columns that are of no use to `left_out`.
    """
    data, unused = _dataset(trainer, sample)
    if not (groupings := _groupings(trainer, sample, unused, left_out)):
        return {}, []

    screen, delay_ms = Screen(data), trainer.history.label_delay_ms
    gains = screen.ranked(groupings, delay_ms)
    keys = [each for each in gains if each.is_key]
    # A column of numbers is an input anyway, so it is taken for a key only if the screen says so.
    ranked = [each for each, gain in gains.items() if not each.is_number or gain >= screen.min_gain]
    ranked.sort(key=lambda each: each.entity not in BUILT_IN.values())
    room = max(0, min(MAX_HISTORIES, MAX_ENTITIES - MAX_WINDOWED - len(entities)))
    combined = screen.combinations(keys, delay_ms)[:room] if delay_ms else []
    tried, rest = ranked[: room - len(combined)] + combined, ranked[room - len(combined) :]
    left_out |= {each.entity.fields[0]: "other columns promised more" for each in rest if not each.is_number}
    # Frauds that come together on a value before any can be reported are what windows can catch.
    bursts = screen.ranked((each for each in keys if each.entity != CARD), delay_ms=0)
    windowed = [each for each, gain in bursts.items() if not each.is_number or gain >= screen.min_gain]
    windowed.sort(key=lambda each: (each.entity not in BUILT_IN.values(), each.is_number))

    def named(chosen: list[Grouping]) -> dict[str, bool]:
        found = {}
        for grouping in chosen:
            if _is_excluded(trainer, name := name_for(grouping.entity, entities), grouping.entity):
                left_out[name] = EXCLUDED
            else:
                entities[name], found[name] = grouping.entity, grouping.is_key
        return found

    return named(tried), list(named(windowed[: min(room, MAX_WINDOWED)]))


def _groupings(trainer: Trainer, sample: Examples, unused: dict[str, str], left_out: dict[str, str]) -> list[Grouping]:
    """Returns the columns that may be keys or categories. `unused` says why an attribute is no input as a number."""
    names, usable = attribute_names(sample.rows["attributes"]), list[Grouping]()
    numbers = dict(zip(names, unpack_attributes(sample.rows["attributes"], names), strict=True))
    for name in names:
        if (no_input := unused.get(ATTRIBUTE_PREFIX + name, "")).startswith((LABEL_LEAKAGE, EXCLUDED)):
            left_out[name] = no_input
            del numbers[name]
    for column in (column for column in text_columns(sample.rows) if column not in left_out):
        texts = (entity := Entity((column,))).values(sample.rows)
        # A column of numbers stays one, though a few of its cells are text.
        as_numbers = np.count_nonzero(~np.isnan(numbers.get(column, np.nan)))
        if column not in TRANSACTIONS.names and as_numbers >= 0.9 * (len(texts) - texts.null_count):
            continue
        numbers.pop(column, None)
        grouping = Grouping.of(entity, texts)
        copied = (f"it groups payments as {each.entity.fields[0]} does" for each in usable if each.same_as(grouping))
        why = why_unusable(grouping, texts, sample) or next(copied, None)
        if why := EXCLUDED if _is_excluded(trainer, name_for(entity, BUILT_IN), entity) else why:
            left_out[column] = why
        else:
            usable.append(grouping)
    return usable + [each for each in integer_codes(numbers, sample.is_fraud) if not any(map(each.same_as, usable))]


def _try(trainer: Trainer, sample: Examples, groups: list[Group], retraining: bool) -> dict[Group, str]:
    """Returns why to leave out each group that does not help."""
    (data, unused), cards = _dataset(trainer, sample), card_hashes(sample.rows)
    dropped = {each: unused[each.names[0]] for each in groups if all(name in unused for name in each.names)}
    windows, histories = (
        [each for each in groups if each not in dropped and (each.kind == HISTORY) == kind] for kind in (False, True)
    )
    if not (windows or histories):
        return dropped
    # Holding out the latest days would hide a new kind of fraud from the trial's models.
    trial = Trial(data, (cards >> 8) % FOLDS if retraining else folds_by_time(data), cards)
    families = [(windows, _RETRAINING_BAR if retraining else _WINDOWS_BAR), (histories, _HISTORY_BAR)]
    # Each family is judged whole first, by a model fitted without it, since other inputs may say the same.
    for family, bar in families:
        if family and set(data.names) - (names := {name for each in family for name in each.names}) - trial.without:
            without = trial.refitted_without(names)
            if bar.credited(gain := trial.gain_over(without)) < bar.family:
                kind = HISTORY if family is histories else "windows"
                dropped |= dict.fromkeys(family, f"all the {kind} together {_effect(gain)}")
                trial = without
    for family, bar in families:
        gains = {each: trial.gain_of(each.names) for each in family if each not in dropped}
        dropped |= {each: f"it {_effect(gain)}" for each, gain in gains.items() if bar.credited(gain) < bar.group}
    return dropped


def _effect(gain: Gain) -> str:
    return f"gained {round(gain.mean, 4) + 0:.2%} ± {gain.error:.2%} in validation"


def _dataset(trainer: Trainer, sample: Examples) -> tuple[Dataset, dict[str, str]]:
    inputs, unused = choose_inputs(sample, trainer.features, trainer.policy.exclude)
    matrix = InputReader(inputs).matrix(sample.rows)
    return Dataset(inputs.names, matrix, sample.is_fraud, sample.weight, sample.times), unused


def _with_groups(trainer: Trainer, groups: Iterable[Group], entities: dict[str, Entity]) -> Trainer:
    names = tuple(name for group in groups for name in group.names)
    return replace(trainer, features=trainer.features | FeatureSet(names, entities))


def _can_have_windows(entity: Entity, examples: Examples) -> bool:
    return entity != CARD and entity.values(examples.rows).null_count < len(examples)


def _is_excluded(trainer: Trainer, name: str, entity: Entity) -> bool:
    return is_named(trainer.policy.exclude, name, *entity.fields)
