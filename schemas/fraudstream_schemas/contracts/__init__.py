"""The events' contracts in each schema language, all derived from the event types."""
