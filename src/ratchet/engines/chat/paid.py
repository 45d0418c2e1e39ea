"""A chat endpoint whose replies are too dear to lose."""

import asyncio
from collections.abc import Callable

from ratchet.engines.chat.endpoint import TRIAL, ChatEndpoint, ChatRequest, ChatSettings
from ratchet.engines.chat.replies import Reply
from ratchet.engines.http import spawn
from ratchet.records import Row


class PaidEndpoint(ChatEndpoint):
    """Each reply is saved before its slot goes to another request, so a kill loses at most `concurrency` of them.

    A request that has been sent is never hung up on, and none is sent once one has failed for good.
    """

    def __init__(
        self,
        settings: ChatSettings,
        role: str,
        fields: Row,
        save: Callable[[ChatRequest, Reply], None],
        checkpoint: Callable[[], None],
    ) -> None:
        """Both functions are called from other threads. `checkpoint` raises if no more is to be asked."""
        super().__init__(settings, role, fields)
        self._save, self._checkpoint = save, checkpoint
        self._under_way: set[asyncio.Task[Reply]] = set()
        self._error: Exception | None = None

    def drain(self) -> None:
        """Send no more, and wait until the replies to what has been sent are saved."""
        self.cancel()
        spawn(self._drained()).result()

    async def _drained(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    def _step(self) -> None:
        super()._step()
        self._require_to_go_on()

    def _require_to_go_on(self) -> None:
        if self._error:
            raise self._error
        self._checkpoint()

    async def _reply(self, request: ChatRequest) -> Reply:
        try:
            return await super()._reply(request)
        except Exception as error:
            self._error = self._error or error
            raise

    async def _post(self, request: ChatRequest) -> Reply:
        if request is TRIAL:
            return await super()._post(request)
        self._require_to_go_on()
        self._under_way.add(task := asyncio.create_task(self._post_and_save(request)))
        task.add_done_callback(self._forget_task)
        return await asyncio.shield(task)

    async def _post_and_save(self, request: ChatRequest) -> Reply:
        reply = await super()._post(request)
        await asyncio.to_thread(self._save, request, reply)
        return reply

    def _forget_task(self, task: asyncio.Task[Reply]) -> None:
        self._under_way.remove(task)
        task.exception()  # or asyncio would log the failure of one that nobody waits for any more
