"""The threads of a `Process`, as greenlets. Its seeded chance says which of them makes the next request."""

from concurrent.futures import Future
from functools import partial
from weakref import WeakKeyDictionary

from greenlet import getcurrent, greenlet

from ratchet.history.state import State


class Thread(greenlet):
    def __init__(self, process, function):
        super().__init__(function, process)
        self.world = process.world
        self.at = None
        """The request that it is about to make, or has made."""
        self.may_go_on = lambda: True

    def pause(self, *at):
        self.at = at
        return self.parent.switch()


def run_one(process):
    """Up to its next request. Returns whether any could run."""
    ready = [each for each in process.threads if each.may_go_on()]
    if not ready:
        return False
    thread = process.world.chance.choice(ready)
    at, thread.at = thread.at, None
    try:
        resume = partial(thread.switch, process.request(*at)) if at else thread.switch
    except BaseException as error:
        resume = partial(thread.throw, error)
    resume()
    if thread.dead:
        process.threads.remove(thread)
    return True


def wait_until(condition):
    while not condition():
        if isinstance(thread := getcurrent(), Thread):
            thread.may_go_on = condition
            thread.parent.switch()
            thread.may_go_on = lambda: True
        else:
            assert run_one(getcurrent()), "every thread waits for another"


def wait(futures, timeout=None):
    wait_until(lambda: all(each.done() for each in futures))


class Executor:
    def __init__(self, *_):
        self._process = getcurrent()

    def submit(self, *call):
        def run():
            try:
                future.set_result(partial(*call)())
            except BaseException as error:
                future.set_exception(error)

        future = Future()
        self._process.threads.append(Thread(self._process, run))
        return future

    def shutdown(self, wait):
        pass


class Lock:
    is_held = False

    def __enter__(self):
        wait_until(lambda: not self.is_held)
        self.is_held = True

    def __exit__(self, *_):
        self.is_held = False


class Fold:
    """A run's state for each thread."""

    def __init__(self):
        self._states = WeakKeyDictionary()

    @property
    def state(self):
        return self._states.get(getcurrent()) or self._states.setdefault(getcurrent(), State())
