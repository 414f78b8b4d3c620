"""Computes each transaction's features: from its own fields, its card's rolling windows and its merchant's risk."""
