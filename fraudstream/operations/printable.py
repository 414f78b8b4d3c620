"""Keeps the text of a record from controlling the terminal."""


def printable(text: str) -> str:
    """Returns the text with its control characters escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
