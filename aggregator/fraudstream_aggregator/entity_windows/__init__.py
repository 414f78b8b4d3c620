"""Windows over any entity, which hold across the partitions of the transactions topic."""
