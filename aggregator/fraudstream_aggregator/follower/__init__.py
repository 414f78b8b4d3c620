"""Entity windows in a worker, which follows every partition of the transactions topic to compute them."""
