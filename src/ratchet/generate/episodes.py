"""From draws to samples, for a recipe whose model takes several turns."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import tee

from ratchet import progress
from ratchet.engines.protocol import TokenEngine
from ratchet.engines.shards import run_shards
from ratchet.errors import InputError
from ratchet.generate.agent import serve_agent
from ratchet.generate.episode import Broken, Episode, Start, Steps
from ratchet.generate.forks import SECONDS_TO_START, Fork, ForkServer
from ratchet.generate.runner import Runner
from ratchet.generate.stage import prompt_limit, sample_seed
from ratchet.generate.turns import take_turns
from ratchet.generate.user_code import Offer
from ratchet.models.chat import ChatFormat
from ratchet.models.parts import Unrenderable
from ratchet.open_files import connections_that_fit
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Drop, Outcome, Prompt, Sample
from ratchet.seeds import derive_seed


class Episodes:
    """Nothing of the user's is imported until it is needed. From now on `chat` shows the tools to the model."""

    def __init__(self, chat: ChatFormat) -> None:
        self.chat, self._settings = chat, chat.recipe.generate
        if not chat.uses_template:
            raise InputError(
                f"Episodes need a chat template, and {chat.model.name} is used without one. Set data.chat_template, "
                "and remove any data.template or data.format."
            )
        chat.offered_tools = lambda: self.offer.tools

    def play(
        self,
        shards: Sequence[Sequence[Draw]],
        engine: TokenEngine,
        sampling: Sampling,
        seed: int,
        first_k: int = 0,
        same_seeds: bool = False,
    ) -> Iterator[Outcome[Sample]]:
        """As `stage.generate`. A shard is given once all of its episodes, and those before, have ended."""

        def starts(draw: Draw) -> Iterator[Start]:
            iteration = 0 if same_seeds else draw.iteration
            for k in range(first_k, first_k + sampling.n):
                own = sample_seed(seed, iteration, draw, k)
                yield Start(draw, k, sampling, own, derive_seed(seed, "episode", iteration, draw.draw))

        # By default, enough to keep the engine full while most of them wait for a tool.
        wanted = self._settings.concurrency or engine.lookahead or 4 * self._settings.batch_size
        runner = Runner(engine, partial(self.play_one, engine), connections_that_fit(wanted, "generate.concurrency"))
        ours, for_runner = tee([start for draw in shard for start in starts(draw)] for shard in shards)
        with closing(run_shards(runner, for_runner, progress.advance)) as results:
            for asked, played in zip(ours, results, strict=True):
                self.chat.model.require_unchanged()
                outcome = Outcome[Sample]()
                for start, result in zip(asked, played, strict=True):
                    if isinstance(result, Sample):
                        outcome.kept.append(result)
                    else:
                        outcome.dropped.append(Drop(start.draw.prompt_id, start.draw.draw, start.k, result))
                yield outcome

    def play_one(self, engine: TokenEngine, start: Start, max_turns: int | None = None) -> Steps[Sample | str]:
        """The sample, or the reason why its prompt is skipped."""
        chat, offer = self.chat, self.offer
        refuse_images(start.draw)
        try:
            if len(chat.prompt_ids(start.draw)) > prompt_limit(chat, start.sampling):
                return "prompt_too_long"
        except Unrenderable as error:
            return error.reason
        episode = Episode(start, engine, chat, max_turns or self._settings.max_turns)
        fork = Fork(self._server, start.seed)
        try:
            yield from serve_agent(episode, fork) if self._settings.agent else take_turns(episode, fork, offer)
        except Broken as fault:
            return episode.sample(str(fault))
        finally:
            fork.hang_up()
        sample = episode.sample()
        return sample if sample.token_ids else "prompt_too_long"

    @cached_property
    def offer(self) -> Offer:
        fork = Fork(self._server, 0)
        try:
            offer: Offer = fork.call("offer", timeout=SECONDS_TO_START).result()
        except Broken as error:
            raise InputError(str(error)) from None
        finally:
            fork.hang_up()
        if offer.tools:
            self.chat.require_readable_calls()
        return offer

    def close(self) -> None:
        if server := vars(self).pop("_server", None):
            server.stop()

    @cached_property
    def _server(self) -> ForkServer:
        return ForkServer(self.chat.recipe)


def refuse_images(prompt: Prompt) -> None:
    if prompt.images:
        raise InputError(
            f"{prompt.prompt_id} has images, and episodes take only text. Set the source's columns.images to false "
            "to leave them out."
        )
