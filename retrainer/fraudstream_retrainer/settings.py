"""The settings that the retrainer adds to the aggregator's."""

from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_retrainer.drift.monitor import DriftPolicy
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.training.budget import Budget
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_schemas.time import Duration


class RetrainerSettings(AggregatorSettings):
    label_delay: Duration = Duration("7d")
    training: TrainingPolicy = TrainingPolicy()
    budget: Budget = Budget()
    drift: DriftPolicy = DriftPolicy()
    retrain: RetrainPolicy = RetrainPolicy()
