"""Escapes control characters, so that a record's text is safe to print on a terminal."""


def printable(text: str) -> str:
    """Returns the text with its control characters escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
