"""The quickstart, from its first import to its end, against the time that it spends in models. By the wall clock."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.peers.bench import Row

IN_MODELS = ("sample", "step", "measure")
WRITING = ("save_model", "start_saving_state", "finish_saving_state")


def rows(bench):
    seconds = bench.apart(quickstart)["seconds"]
    inside, writing = (sum(seconds.get(name, 0) for name in names) for names in (IN_MODELS, WRITING))
    outside = seconds["all"] - inside
    parts = f"{outside:.0f} s: {seconds['start']:.0f} to start, {writing:.0f} to write checkpoints"
    beside = f"inside them: {inside:.0f} s, {seconds['uploading']:.0f} of which beside uploads"
    yield Row("The quickstart outside models", parts, beside, f"{outside / inside:.0%}")


def quickstart(bench):
    """A model's time runs from the call to its worker until the last answer is read."""
    seconds, started = Counter(), time.perf_counter()
    from ratchet import run_recipe
    from ratchet.store.objects import Store
    from ratchet.workers.worker import Worker

    call, upload = Worker.call, Store.upload_folder

    def items(stream, method, began):
        for item in stream:
            seconds[method] += (now := time.perf_counter()) - began
            began = now
            yield item

    def timed_call(worker, method, *arguments, **keywords):
        began = time.perf_counter()
        if method in IN_MODELS:
            seconds.setdefault("start", began - started)
        if isinstance(result := call(worker, method, *arguments, **keywords), Iterator):
            return items(result, method, began)
        seconds[method] += time.perf_counter() - began
        return result

    def timed_upload(*arguments):
        began, files = time.perf_counter(), upload(*arguments)
        seconds["uploading"] += time.perf_counter() - began
        return files

    Worker.call, Store.upload_folder = timed_call, timed_upload
    with tempfile.TemporaryDirectory(dir=bench.folder) as store:
        status = run_recipe("quickstart", store=store).status()
        seconds["all"] = time.perf_counter() - started
    return {"seconds": seconds, "status": status}
