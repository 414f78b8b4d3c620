"""Promoting by hand."""

from fraudstream.bus.releasing import promote

__all__ = ["promote"]
