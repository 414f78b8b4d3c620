"""Promoting, pinning and rolling back by hand."""

from fraudstream.bus import releasing
from fraudstream.bus.card_key import tokens_on
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.releasing import roll_back
from fraudstream_retrainer.registry import Registry
from fraudstream_schemas.control import Release
from fraudstream_schemas.errors import BadBundle

__all__ = ["pin", "promote", "roll_back"]


def promote(kafka: Kafka, registry: Registry, version: str, why: str) -> Release:
    # A model's seed has tokens, which must be the ones that the workers make.
    tokens_on(kafka).agree()
    return releasing.promote(kafka, registry, version, why)


def pin(kafka: Kafka, registry: Registry, version: str | None, why: str) -> None:
    """Keeps the live model in place until it is unpinned, having first made `version` live if one is named."""
    live = registry.live()
    if not (version or live):
        raise BadBundle("No model is live, so name the one to pin; `fraudstream models` lists them")
    if version and not (live and live.model == version):
        promote(kafka, registry, version, why)
    registry.pin()
