"""Restores card state after a restart, a rebalance or a change of the partition count."""
