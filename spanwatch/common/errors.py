"""The error that reaches a user as one line."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause."""
