"""A job's record: which runs its phases are. All that has been done is in those runs' journals."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ratchet.errors import DamagedError
from ratchet.store.entries import RUN_NAME, Parent
from ratchet.store.objects import Store
from ratchet.store.seal import is_intact, sealed

JOB_KEY = "job.json"


class PhaseRecord(BaseModel):
    name: str
    run: Annotated[str, Field(pattern=f"^{RUN_NAME}$")]
    """`JOB.NAME`, or in a rerun the parent job's run for a phase before the branch."""
    trains_policy: bool
    names: list[str] = []
    """Its `run:` models. They are pinned only once it begins."""


class JobRecord(BaseModel):
    recipe: dict[str, Any]
    """With its phases, as it was last run."""
    phases: list[PhaseRecord]
    parent: str | None = None
    """Of a rerun, the job that it branched from."""
    start: str | None = None
    """And where, such as `rl:2:select`."""
    aliases: list[str] = []
    """The jobs that it descends from. Its recipe may name a phase by theirs."""
    branches: dict[str, Parent] = {}
    """By name, the phase that goes on from the middle of the parent job's."""

    @property
    def runs(self) -> dict[str, str]:
        return {phase.name: phase.run for phase in self.phases}

    @property
    def final(self) -> PhaseRecord:
        """The phase whose best model is the job's: the last that trains the policy, if any does."""
        return next((phase for phase in reversed(self.phases) if phase.trains_policy), self.phases[-1])


def read_job(folder: Store) -> JobRecord | None:
    [content] = folder.read([JOB_KEY])
    if content is None:
        return None
    try:
        if is_intact(content):
            return JobRecord.model_validate_json(content)
    except ValidationError:
        pass
    raise DamagedJob(f"{folder.locate(JOB_KEY)} is damaged.", folder.name)


def write_job(folder: Store, record: JobRecord) -> None:
    folder.write(JOB_KEY, sealed(record.model_dump_json(indent=1).encode()))


class DamagedJob(DamagedError):
    def __str__(self) -> str:
        return f"{self.fault} It holds no work. Delete it, and repeat the command that started the job."
