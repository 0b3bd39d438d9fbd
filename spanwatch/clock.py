"""The server's time of day."""

import time


def now() -> float:
    return time.time()
