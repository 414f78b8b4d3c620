"""Gives commands their settings and their Kafka. The imports wait for the call, so that `--help` is quick."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fraudstream.settings import Settings
    from fraudstream_core.kafka.cluster import Kafka
    from fraudstream_core.pan.tokens import CardTokens
    from fraudstream_retrainer.store.data_dir import DataDir


def load_settings(**overrides: Any) -> "Settings":
    from fraudstream import settings

    return settings.load_settings(**overrides)


def connect(settings: "Settings | None" = None, make_topics: bool = False) -> "Kafka[Settings]":
    """Returns the Kafka transport for these settings, or by default for those that `load_settings` finds."""
    from fraudstream_core.kafka.admin import create_topics
    from fraudstream_core.kafka.cluster import Kafka

    kafka = Kafka(settings or load_settings())
    if make_topics:
        create_topics(kafka)
    return kafka


def card_tokens(settings: "Settings") -> "CardTokens":
    from fraudstream_core.pan.tokens import CardTokens

    return CardTokens(settings.cards, settings.home)


def data_dir(settings: "Settings") -> "DataDir":
    from fraudstream_retrainer.store.data_dir import DataDir

    return DataDir(settings.home)
