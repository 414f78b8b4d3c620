"""Drift checks, and the diagnosis that combines them."""
