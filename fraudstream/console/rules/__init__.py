"""Editing and previewing rules and lists."""
