"""Wording that messages share."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` with its control and direction characters spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    """As in "1 file" and "2 files"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], most: int = 8) -> str:
    """The first `most` items, and how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
