"""Analysts' rules, and the block and allow lists."""
