"""A token bucket that is handed its clock."""


class Bucket:
    def __init__(self, size: int, per_second: float) -> None:
        self._gap = 1 / per_second
        self._slack = (size - 1) * self._gap
        self._full_at = self._taken_at = 0.0

    def ready_at(self, now: float) -> float:
        if now < self._taken_at:  # the clock has been set back
            self._full_at = self._taken_at = now
        return max(now, self._full_at - self._slack)

    def used(self, now: float) -> float:
        return max(self._full_at - now, 0) / self._gap

    def take(self, now: float) -> bool:
        if self.ready_at(now) > now:
            return False
        self._full_at, self._taken_at = max(self._full_at, now) + self._gap, now
        return True
