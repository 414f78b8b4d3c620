"""The settings that the aggregator adds to the shared ones."""

from typing import Self

from pydantic import Field, model_validator

from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_core.settings import CoreSettings


class AggregatorSettings(CoreSettings):
    features: FeaturePolicy = FeaturePolicy()
    # The fields of each entity that is not built in.
    entities: dict[str, tuple[str, ...]] = Field(default={})

    @model_validator(mode="after")
    def _entities_declared(self) -> Self:
        FeatureSet.of(self.features.names, self.entities)
        return self

    @property
    def feature_set(self) -> FeatureSet:
        """The features and entities that the settings name. Models and rules may request more."""
        mapped = None if self.mapping.time_zone == "UTC" else self.mapping.time_zone
        return FeatureSet.of(self.features.names, self.entities, self.features.time_zone or mapped)

    @property
    def state_retention_ms(self) -> int:
        return self.features.retention_ms
