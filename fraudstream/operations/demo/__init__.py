"""The whole system on local servers: it trains on the first part of a stream, and replays the rest."""
