"""Made-up time for real code. Threads run one at a time, in an order that depends only on how long each sleeps."""

import heapq
import itertools
import threading


class Timeline:
    """It stands in for the `time` module."""

    def __init__(self):
        self._now, self._due, self._order = 0.0, [], itertools.count()

    def monotonic(self):
        return self._now

    time = monotonic

    def after(self, seconds, event):
        heapq.heappush(self._due, (self._now + seconds, next(self._order), event))

    def sleep(self, seconds):
        self._park(seconds, self._run_until_a_thread_is_due)

    def start(self, body):
        """Run the body in a thread of its own, from now on."""

        def run():
            self._park(0, parked.release)
            try:
                body()
            finally:
                self._run_until_a_thread_is_due()

        parked = threading.Semaphore(0)
        threading.Thread(target=run, daemon=True).start()
        parked.acquire()

    def lock(self):
        return _Flag(self)

    event = lock

    def _park(self, seconds, meanwhile):
        wake = threading.Lock()
        wake.acquire()
        self.after(seconds, wake)
        meanwhile()
        wake.acquire()

    def _run_until_a_thread_is_due(self):
        while True:
            self._now, _, due = heapq.heappop(self._due)
            if not callable(due):
                due.release()
                return
            due()


class _Flag:
    """An event or a lock, whose waiters let the other threads run."""

    def __init__(self, timeline):
        self._timeline, self._is_set = timeline, False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, seconds):
        self._timeline.sleep(seconds)
        return self._is_set

    def __enter__(self):
        while self._is_set:
            self._timeline.sleep(0.001)
        self.set()

    def __exit__(self, *_):
        self._is_set = False
