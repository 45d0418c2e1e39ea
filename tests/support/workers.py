"""Workers for tests."""

from concurrent.futures import Future
from pkgutil import resolve_name


class named:
    """Builds `module:Class` in the worker, which need not be able to import the tests."""

    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return resolve_name, (self._name,)


class InlineWorker:
    """In this process and thread."""

    def __init__(self, role, build, **options):
        self.remote, self.alive = build(), True

    def submit(self, calls):
        future = Future()
        try:
            future.set_result(calls(self.remote))
        except Exception as error:
            future.set_exception(error)
        return future

    def stop(self):
        self.alive = False
