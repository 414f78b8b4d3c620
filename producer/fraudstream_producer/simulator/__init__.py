"""A seeded simulator of cardholders, merchants, payments and fraud."""
