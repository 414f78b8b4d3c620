"""What the aggregator takes from the control topic: the merchant statistics that the retrainer publishes."""

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.features.merchants import MerchantRisk
from fraudstream_core.control.handler import ControlHandler
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.control import ControlRecord, MerchantChanges


class MerchantControls(ControlHandler):
    BLOB_PREFIXES = ("tallies/",)

    def __init__(self, features: FeaturePolicy) -> None:
        super().__init__()
        self.merchants = MerchantRisk(features.merchant_features)

    def prepare(self) -> None:
        self.merchants.prepare()

    def _apply(self, record: ControlRecord) -> None:
        if isinstance(record, MerchantChanges):
            self.merchants.add(record, from_arrow(self._take_blob(record.blob)))

    def _remove(self, key: str) -> None:
        self.merchants.remove(key)
