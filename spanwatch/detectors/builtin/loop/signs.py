"""The names of what a turn can show."""

from enum import IntEnum


class Sign(IntEnum):
    """From best to worst. A turn is as good as its best call."""

    # Something new.
    NEW_RESULT = 0
    NEW_CALL = 1  # with an answer that only acknowledges it
    NEW_FAILURE = 2

    # A repeat with a reason.
    SECOND_LOOK = 3  # something new has happened since this call was last made
    WAITING = 4

    # Ambiguous: good work may look the same.
    UNKNOWN = 5  # it looks like a repeat, but content is missing
    SAME_STATUS = 6  # whose value we do not know: it may mean that a job is still going
    SAME_MISS = 7  # under other arguments
    SAME_ANSWER = 8  # under other arguments
    TEMPORARY_FAILURE = 9
    LIKE_RESULT = 10  # it differs only in what is masked
    SHORT_RESULT = 11
    STATUS_RESULT = 12
    AFTER_ACTION = 13  # a call in between may have changed something
    SAME_REPLY = 14  # from a model, with no tool
    TALKING_HANDOFF = 15  # the agents do say something new

    # Proof.
    REFUSAL = 16
    IGNORED_ARGUMENTS = 17  # a list from a search, or a whole page, that other arguments have already brought
    SAME_LIST = 18
    SAME_FAILURE = 19
    LONG_RESULT = 20
    HANDOFF_CIRCLE = 21
    DUPLICATE = 22  # of a tool that the settings say must not be repeated

    @property
    def is_new(self) -> bool:
        return self <= Sign.NEW_FAILURE

    @property
    def is_proof(self) -> bool:
        return self >= Sign.REFUSAL

    @property
    def has_new_arguments(self) -> bool:
        return self in (Sign.SAME_MISS, Sign.SAME_ANSWER)

    @property
    def pattern(self) -> str:
        """Its name in a finding's evidence."""
        return self.name.lower()
