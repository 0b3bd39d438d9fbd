"""Threads and connections do not survive a fork, so their owners start again in the child."""

import os
from collections.abc import Callable
from weakref import WeakMethod


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as its object lives."""
    weak = WeakMethod(method)

    def call() -> None:
        if alive := weak():
            alive()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
