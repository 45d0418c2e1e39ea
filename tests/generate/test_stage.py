"""From draws to samples, on an engine that ends its requests in an order of its own."""

from types import SimpleNamespace

from ratchet.engines.protocol import Completion, Engine
from ratchet.generate.stage import generate
from ratchet.recipe.generate import Sampling
from tests.support.data import draw


class LastFirst(Engine):
    lookahead = 100

    def __init__(self, events):
        super().__init__()
        self._events, self._jobs = events, []

    def _start(self, jobs):
        self._jobs += jobs

    def _step(self):
        self._events.append("ended")
        job = self._jobs.pop()
        job.finish(Completion([job.request.seed], None, "stop"))


def test_each_response_is_decoded_as_it_ends_and_goes_to_its_own_sample():
    events = []
    chat = SimpleNamespace(
        context=1000,
        model=SimpleNamespace(require_unchanged=lambda: None),
        render=lambda each: SimpleNamespace(text="", images=[]),
        ids_of=lambda _: [1],
        response=lambda _, ids, *__: events.append("decoded") or str(ids[0]),
    )
    outcomes = list(generate([[draw(number=0)], [draw(number=1)]], LastFirst(events), chat, Sampling(n=2), 0))
    samples = [sample for outcome in outcomes for sample in outcome.kept]
    assert events == ["ended", "decoded"] * 4
    assert [each.response for each in samples] == [str(each.seed) for each in samples]
