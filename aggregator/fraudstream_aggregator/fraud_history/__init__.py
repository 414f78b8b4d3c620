"""Features that come from labels, for any entity, computed from what the retrainer publishes."""
