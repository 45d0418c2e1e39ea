"""TensorBoard's event files, in the run's folder. Each is written whole and once, so it works on S3 too."""

import io
import re
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ratchet.errors import TransientError
from ratchet.store.entries import Ending
from ratchet.track.tracker import Point, TrackedRun

_PREFIX = "events.out.tfevents."


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        self._folder = run.folder / "tensorboard"

    def received(self) -> int:
        names = [name for name in self._folder.names() if re.fullmatch(rf"{_PREFIX}\d+", name)]
        if not names:
            return 0
        [last] = self._folder.read(names[-1:])
        return int(names[-1].removeprefix(_PREFIX)) + _count_records(last or b"") - 1

    def send(self, first: int, points: Sequence[Point]) -> None:
        content = io.BytesIO()
        records = RecordWriter(content)
        records.write(Event(wall_time=points[0].time, file_version="brain.Event:2").SerializeToString())
        for point in points:
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()])
            records.write(Event(wall_time=point.time, step=point.x, summary=summary).SerializeToString())
        if not self._folder.create(f"{_PREFIX}{first:012d}", content.getvalue()):
            raise TransientError("Another process is writing the same events.")

    def close(self, ending: Ending) -> None:
        """Every file is complete, and TensorBoard knows no endings."""


def _count_records(content: bytes) -> int:
    """A record is its length in 8 bytes, its data, and two checksums of 4."""
    count = offset = 0
    while offset < len(content):
        count, offset = count + 1, offset + 16 + int.from_bytes(content[offset : offset + 8], "little")
    return count
