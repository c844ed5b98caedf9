import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0
        self._due = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds, until=lambda: False):
        """Whether `until` came true in time."""
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
            if until():
                return True
        self.now = end
        return False
