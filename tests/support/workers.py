"""Workers for tests."""

from pkgutil import resolve_name

from ratchet.workers.handle import Handle
from ratchet.workers.worker import WorkerDied


class named:
    """Builds `module:Class` in the worker, which need not be able to import the tests."""

    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return resolve_name, (self._name,)


class InlineWorker(Handle):
    """In this process. Like a real one, it is found dead only at the next call."""

    alive = True

    def __init__(self, name, build, **options):
        super().__init__()
        self.role, self.is_doomed = build(), False

    def call(self, method, *arguments, **keywords):
        if self.is_doomed:
            self.stop()
            raise WorkerDied("The worker was killed.")
        return getattr(self.role, method)(*arguments, **keywords)

    def stop(self):
        self.alive = False
