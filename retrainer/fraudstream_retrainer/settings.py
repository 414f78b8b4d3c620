"""The settings that the retrainer adds to the aggregator's."""

from fraudstream_aggregator.settings import AggregatorSettings


class RetrainerSettings(AggregatorSettings):
    label_delay: Duration = Duration("7d")
    training: TrainingPolicy = TrainingPolicy()
    budget: Budget = Budget()
    drift: DriftPolicy = DriftPolicy()
    retrain: RetrainPolicy = RetrainPolicy()
