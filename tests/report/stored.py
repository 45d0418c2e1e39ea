"""Runs written straight into a store: the real selectors, figures and gate, but made-up answers and no model."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from ratchet.evaluate.metrics import evaluate
from ratchet.history.state import State
from ratchet.loop.shards import Draft, JournalTable
from ratchet.records import Outcome
from ratchet.select.stage import select
from ratchet.store.disk import LocalStore
from ratchet.store.entries import Closed, Evaluated, Fingerprint, Opened, Skipped, Trained, Writer
from ratchet.store.journal import Journal
from ratchet.store.tables import to_parquet
from tests.support import gate
from tests.support.data import draw, sample, settings

PROMPTS, HELD_OUT = 24, 8


class _HastyStore(LocalStore):
    """Waiting for the disk would be most of these tests' time."""

    def _write(self, key, content, exclusive):
        path = Path(self.locate(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def improving(iteration, number, k):
    """One more of every four answers is right after each iteration."""
    return {"reward": float(k < iteration)}


def passing(iteration, number):
    return {"reward": float(number < 2 + 2 * iteration)}


def mostly_right(iteration, number):
    """Seven of eight prompts gain at once, which is no luck."""
    return {"reward": float(iteration > 0 or number == 0)}


def store_run(
    name="demo",
    overrides=(),
    sampled=improving,
    held_out=passing,
    tested=None,
    entropy=(1.0, 0.6, 0.3),
    source="sums",
    prompt="Pick",
    ending=("complete", None),
    store="runs",
    size=HELD_OUT,
    first_test_row=1000,
    fingerprints=(),
):
    """An iteration for each `entropy`. The functions give an answer's fields, with `tokens` for its length.

    For a held-out prompt they may give a list, of several answers. The gate has `size` prompts, from row 0.
    """
    sources = [{"path": "/home/me/sums.jsonl", "name": source}]
    recipe = settings(
        *overrides,
        model="org/base",
        iterations=3,
        data={"sources": sources, "prompts_per_iteration": PROMPTS},
        score={"rewards": [{"kind": "math"}]},
        select={"method": "groups"},
        train={"loss": "grpo"},
        evaluate={"sources": sources, "test": sources if tested else []},
    )
    journal = Journal(_HastyStore(str(Path(store, name).absolute())))
    driver = SimpleNamespace(folder=journal.folder, recipe=recipe, commit=lambda entry: journal.append(entry, "writer"))
    data = Fingerprint(location=sources[0]["path"], digest=f"{sum(map(ord, source)):064x}", rows=100)
    known = dict.fromkeys(["data.sources.0", "evaluate.sources.0", "evaluate.test.0"], data)
    known["model"] = Fingerprint(location=recipe.model, digest="c0ffee" * 6)
    known |= dict(fingerprints)
    writer = Writer(id="writer", host="elsewhere", pid=1)
    driver.commit(Opened(version="0.1.0", writer=writer, recipe=recipe.model_dump(mode="json"), fingerprints=known))

    def shard(iteration, table, outcome, inputs, size=PROMPTS):
        JournalTable(driver, iteration, table).commit(Draft(range(size), outcome, inputs))
        return len(journal.entries)

    def answer(iteration, number, k, row, fields):
        made = {"iteration": iteration, "k": k, "source": source, "prompt_id": f"{source}:{row}", "weights_from": 0}
        made |= {"prompt": f"{prompt} {row}", "response": f"Answer {iteration}.{number}.{k}", "answer": "2"}
        return sample(number=number, token_ids=[1] * fields.pop("tokens", 20), **made | fields)

    def score(iteration, prefix, answers, inputs, size):
        bare = [replace(each, reward=None, unscored=None) for each in answers]
        made = shard(iteration, f"{prefix}samples", Outcome(bare), inputs, size)
        return shard(iteration, f"{prefix}scores", Outcome(answers), [made], size)

    def state():
        return State().apply(journal.entries)

    def weights(iteration):
        return state().updates[iteration].number if iteration else 1

    def measure(iteration, split, make):
        def answers(of):
            made, first = (make(of, number) for number in range(size)), first_test_row if split == "test" else 0
            groups = enumerate(each if isinstance(each, list) else [each] for each in made)
            return [answer(of, n, k, first + n, fields) for n, group in groups for k, fields in enumerate(group)]

        inputs = [score(iteration, f"{split}_", answers(iteration), [weights(iteration)], size)]
        figures, best = evaluate(answers(iteration), recipe.evaluate), state().best
        judged = split == "eval" and iteration
        verdict = gate.judge(answers(iteration), answers(best), best, recipe.evaluate) if judged else None
        driver.commit(Evaluated(iteration=iteration, split=split, evaluation=figures, verdict=verdict, inputs=inputs))

    if held_out:
        measure(0, "eval", held_out)
    for index, nats in enumerate(entropy, 1):
        base = weights(state().head)
        prompts = shard(index, "prompts", Outcome([draw(number=n, iteration=index) for n in range(PROMPTS)]), [])
        first = (index - 1) * PROMPTS
        answers = [answer(index, n, k, first + n, sampled(index, n, k)) for n in range(PROMPTS) for k in range(4)]
        scores = score(index, "", answers, [base, prompts], PROMPTS)
        if nats is None:  # the run stopped here
            break
        examples = shard(index, "examples", kept := select(answers, recipe.select), [scores])
        if not kept.kept:
            driver.commit(Skipped(iteration=index, reason="No answer was kept.", inputs=[examples]))
            continue
        steps = [{"step": step, "loss": 0.1, "entropy": nats, "tokens": 500} for step in (1, 2)]
        trained = Trained(
            iteration=index,
            inputs=[base, examples],
            seconds=30,
            steps=2 + getattr(journal.entries[base - 1], "steps", 0),
            steps_file=journal.folder.write(f"steps-{index}.parquet", to_parquet(steps)),
            weights=str(index) * 64,
            model=[journal.folder.write(f"model-{index}/config.json", b"{}")],
            resume_state=[],
            probe=[],
        )
        driver.commit(trained)
        measure(index, "eval", held_out)
    for iteration in {0, state().best} if tested else ():
        measure(iteration, "test", tested)
    if ending:
        driver.commit(Closed(state=ending[0], message=ending[1]))
    return journal
