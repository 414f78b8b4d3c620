"""The settings that the aggregator adds to the shared ones."""

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_core.settings import CoreSettings


class AggregatorSettings(CoreSettings):
    features: FeaturePolicy = FeaturePolicy()

    @property
    def state_retention_ms(self) -> int:
        return self.features.retention_ms
