"""Finds cards that act together, and merchants that defrauded cards had in common."""
