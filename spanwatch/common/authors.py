"""How a record tells an author whom a named token vouches for from one who only gave a name."""

_MARK = " (verified)"


def verified(name: str) -> str:
    return name + _MARK


def unverified(name: str) -> str:
    """The name as it was given, unless it imitates the mark."""
    return name.replace(_MARK, " (unverified)")


def name_and_proof(author: str) -> tuple[str, bool]:
    return author.removesuffix(_MARK), author.endswith(_MARK)
