"""Finds the entities that people can ask about, which include those that a model or a rule has brought."""

from contextlib import suppress

from msgspec.structs import astuple

from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_scorer.rules.store import RuleSet


def known_features(settings: Settings, rule_set: RuleSet | None = None) -> FeatureSet:
    """Returns the features and entities of the settings, the live model and the rules, in that order of precedence."""
    rule_set, known = rule_set or RuleSet(), settings.feature_set
    live = rule_set.live or DataDir(settings.home).registry.live()
    for request in filter(None, [live and live.features, *(rule.features for rule in rule_set.rules.values())]):
        with suppress(ValueError):
            known |= FeatureSet.of(*astuple(request))
    return known
