"""Finds, tokenises and masks card numbers (primary account numbers, or PANs)."""
