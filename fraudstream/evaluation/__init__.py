"""Backtests, rehearsals and model comparisons."""
