"""The patterns that pick names, in settings and in dialects."""

from fnmatch import fnmatchcase


def fits(name: str, pattern: str) -> bool:
    """Only `*` and `?` are special, because names may hold brackets."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))
