"""Scoring of uploaded files."""
