"""Journals to track, and trackers' servers on loopback."""

import gzip
import json
import os
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from ratchet.measures import Evaluation
from ratchet.recipe import Recipe
from ratchet.store.entries import Closed, Evaluated, Opened, Snapshot, Updated, Verdict, Writer
from ratchet.store.tables import to_parquet
from ratchet.track.host import ENVIRONMENT
from ratchet.workers.lifetime import OwnedProcess, scratch_folder
from tests.support.processes import wait_for


class Entries(list):
    """A journal's entries, made without a model. Step n of iteration i has the loss 10 i + n."""

    def __init__(self, folder):
        self.folder = folder
        self.open()
        self.evaluate(0)

    def open(self):
        writer = Writer(id=f"writer{len(self)}", host="host", pid=1)
        recipe = Recipe(name="demo", model="tiny").model_dump(mode="json")
        self.append(Opened(version="0", writer=writer, recipe=recipe, fingerprints={}))

    def train(self, iteration, steps=2, snapshot=False):
        rows = [{"step": step, "loss": 10.0 * iteration + step} for step in range(1, steps + 1)]
        file = self.folder.write(f"steps-{len(self)}.parquet", to_parquet(rows))
        fields = {"iteration": iteration, "steps": steps, "steps_file": file}
        update = Updated(loss=iteration, own_steps=steps, **fields)
        self.append(Snapshot(resume_state=[], **fields) if snapshot else update)

    def evaluate(self, iteration, split="eval", accepted=True):
        figures = Evaluation(4, iteration / 4, (0, 1), finished=1, length=2, unscored=0)
        verdict = Verdict(against=0, gain=0, interval=(0, 1), more_unscored=False, best=accepted, accepted=accepted)
        verdict = verdict if iteration and split == "eval" else None
        self.append(Evaluated(iteration=iteration, split=split, evaluation=figures, verdict=verdict))

    def iterate(self, iteration):
        self.train(iteration)
        self.evaluate(iteration)

    def close(self, state="complete"):
        self.append(Closed(state=state))


def tensorboard_curves(folder):
    """As TensorBoard itself reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@contextmanager
def mlflow_server(port):
    """MLflow's own server, on a SQLite database. Yields a client of its REST API."""
    with scratch_folder() as folder, (folder / "log").open("wb") as log:
        stores = {"_MLFLOW_SERVER_FILE_STORE": "sqlite:///mlflow.db", "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder)}
        command = [sys.executable, "-m", "flask", "--app", "mlflow.server:app", "run", "--port", str(port)]
        server = OwnedProcess(command, env=os.environ | ENVIRONMENT | stores, cwd=folder, stdout=log, stderr=log)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/2.0/mlflow", trust_env=False, timeout=60)

        def answers():
            assert server.process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return client.get("/experiments/get", params={"experiment_id": 0}).raise_for_status()

        try:
            wait_for(answers)
            yield client
        finally:
            client.close()
            server.stop()


@contextmanager
def wandb_server():
    """W&B's server is not public. This keeps the rows that the real client streams, and answers its query to resume.

    Yields its URL, and the rows by run.
    """
    histories = defaultdict(list)

    def answer(query, variables):
        project = {"id": "project", "name": "ratchet", "entity": {"id": "team", "name": "team"}}
        if "upsertBucket" in query:
            run = {"id": "run", "name": variables.get("name"), "displayName": "demo", "project": project}
            return {"upsertBucket": {"bucket": run}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query and (rows := histories.get(variables["name"])):
            tails = {"historyTail": json.dumps([json.dumps(rows[-1])]), "eventsTail": "[]"}
            counts = {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
            stored = {"config": "{}", "summaryMetrics": json.dumps(rows[-1]), "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": {"id": "run", "name": variables["name"]} | tails | counts | stored}}
        return {"viewer": {"id": "user", "entity": "team", "username": "user"}} if "viewer" in query else {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
            if self.path.endswith("/file_stream"):
                lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
                histories[self.path.split("/")[-2]] += map(json.loads, lines)
            reply = json.dumps({"data": answer(body.get("query", ""), body.get("variables"))}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url, histories
        finally:
            server.shutdown()
