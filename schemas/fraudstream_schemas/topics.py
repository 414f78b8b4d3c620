"""The topics' names."""

from fraudstream_schemas.config import SettingsGroup


class Topics(SettingsGroup):
    transactions: str = "fraud.transactions"
    labels: str = "fraud.labels"
    features: str = "fraud.features"
    decisions: str = "fraud.decisions"
    alerts: str = "fraud.alerts"
    drift: str = "fraud.drift"
    control: str = "fraud.control"
    dead_letters: str = "fraud.dead-letters"
