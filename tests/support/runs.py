"""For tests that compare whole runs."""

from collections import Counter

from ratchet import RatchetError
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store


def weights(run):
    return [iteration["weights"] for iteration in run.status()["iterations"]]


def stops(name):
    """The entries of a run after which `stop_after_each_commit` stops it. It commits a resume state as it stops."""
    entries = Journal(open_store("runs") / name).entries
    return [entry for entry in entries if entry.kind not in ("opened", "state_stored", "closed")]


def stop_after_each_commit(monkeypatch):
    """From now on a run stops after each piece of work. Returns a growing count of how often each draw is sampled."""
    append, sample, asked = Journal.append, SamplingTrainer.sample, Counter()

    def stop_after_each_piece_of_work(journal, entry, writer):
        append(journal, entry, writer)
        if entry.kind not in ("opened", "closed"):
            raise RatchetError("Stopped.")

    def count_draws(policy, shards, *arguments):
        for shard, outcome in zip(shards, sample(policy, shards, *arguments), strict=True):
            asked.update((each.source, each.iteration, each.draw) for each in shard)
            yield outcome

    monkeypatch.setattr(Journal, "append", stop_after_each_piece_of_work)
    monkeypatch.setattr(SamplingTrainer, "sample", count_draws)
    return asked
