"""A program that imports the user's code once, and forks a process for each episode.

The sampler cannot fork for itself: it holds a model, threads and perhaps a GPU.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from ratchet.errors import RatchetError
from ratchet.functions import forget_imports, threads_and_files
from ratchet.generate.user_code import EpisodeCode
from ratchet.recipe.generate import Generate
from ratchet.recipe.sandbox import SandboxSettings


def main() -> None:
    sys.stdout = sys.stderr  # unbuffered, so that nothing printed is lost when a fork ends
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, and no episode must break of it
    sampler = Connection(int(sys.argv[1]))
    settings, before = sampler.recv(), threads_and_files()
    try:
        code = EpisodeCode(*settings)
    except RatchetError as error:
        sampler.send(error)
        return
    survives_a_fork = threads_and_files() == before
    sampler.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the forks
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(sampler)) as pipe:
                if not os.fork():
                    sampler.close()
                    _serve(pipe, settings, code if survives_a_fork else None)


def _serve(pipe: Connection, settings: tuple[Generate, SandboxSettings], code: EpisodeCode | None) -> NoReturn:
    """The whole life of a fork. It ends when the sampler hangs up, together with all that it has started."""
    os.setsid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=_as_a_users_fork(pipe))
        pipe.send(os.getpid())
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP hangs in a fork, once the parent has used it
        if not code:  # a fork has none of the threads that the import started, and would share its connections
            forget_imports()
            code = EpisodeCode(*settings)
        with suppress(EOFError, ConnectionError):
            while True:
                pipe.send(code.answer(*pipe.recv()))
    except Exception:
        traceback.print_exc()
    finally:
        try:
            if code:
                code.answer("close")
        finally:
            os.killpg(0, signal.SIGKILL)
            os._exit(1)


def _as_a_users_fork(pipe: Connection) -> Callable[[], None]:
    def leave() -> None:
        pipe.close()  # or it would hide the episode's death
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    return leave


if __name__ == "__main__":
    main()
