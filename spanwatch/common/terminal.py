"""Keeps text from spans from driving a terminal."""


def plain(text: str) -> str:
    """The text on one line, with control characters and direction marks spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
