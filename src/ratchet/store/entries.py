"""The entries of a run's journal. These classes are the stored format: change them only compatibly."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, field_validator

from ratchet.measures import Evaluation, Measure
from ratchet.records import Part, Place

FORMAT = 3
PRUNER = "prune"
"""The `writer_id` of `ratchet prune`."""
REPAIRER = "repair"
"""The `writer_id` of `ratchet repair`."""
RUN_NAME = r"\w[\w.+=-]{0,127}"

Table = Literal[
    "prompts", "samples", "scores", "examples", "fixed", "eval_samples", "eval_scores", "test_samples", "test_scores"
]
Stage = Literal["blend", "generate", "score", "select", "train", "evaluate"]
Split = Literal["eval", "test"]
Ending = Literal["complete", "stopped", "stalled", "failed", "interrupted"]
ENDED = ("complete", "stopped")
"""The endings of a run that has done its work."""


def inside(key: str) -> str:
    """The key, if it cannot lead out of the folder that it is relative to."""
    if "\0" in key or not {"", ".", ".."}.isdisjoint(key.split("/")):
        raise ValueError(f"the key {key!r} leads outside the run")
    return key


class File(BaseModel):
    key: Annotated[str, AfterValidator(inside)]
    """Relative to the run's folder."""
    size: int
    sha256: str
    run: str | None = Field(default=None, pattern=f"^{RUN_NAME}$", exclude_if=lambda run: run is None)
    """The run of the same store in whose folder it is, if it was inherited."""


class Writer(BaseModel):
    """One attempt at a run."""

    id: str
    host: str
    pid: int


class Fingerprint(BaseModel):
    """What a location in the recipe held."""

    location: str
    digest: str
    """The commit of a hub model; for anything else a SHA-256 of its content."""
    rows: int | None = None
    dropped: dict[str, int] = {}
    read_as: str | None = None
    """Which of a source's columns gave what. None if the run began before layouts were recognised."""
    rules: int = 1
    """The version of Ratchet's own rules by which a source was read, or by which a reward grades."""
    commit: str | None = None
    """Of a hub dataset."""


class BrokenGuard(BaseModel):
    source: str
    drop: float
    """From the starting model's mean."""
    max_drop: float


class Verdict(BaseModel):
    """The gate's comparison of a candidate with the best checkpoint before it."""

    against: int
    gain: float
    """Above 0 is better, so of a loss it is the fall."""
    interval: tuple[float, float]
    more_unscored: bool
    """Whether a paired interval shows that it leaves more answers unscored."""
    best: bool
    accepted: bool
    proven: bool = False
    """Whether the test showed it to be better. Before format 3 none was made."""
    prompts: int | None = None
    """How many the verdict took. Before format 3, all."""
    partial: bool = False
    """Whether evaluation stopped early, so that its metrics compare with no others."""
    leads: bool = False
    """Whether it was scored in full and accepted, with a higher mean than any before."""
    more_prompts: int | None = None
    """About how many more would prove a gain that is not proven."""
    broken_guards: list[BrokenGuard] = []
    clip: float | None = None
    """Where the rewards have no bounds, the largest difference on one prompt that the test counted."""


class Group(BaseModel):
    """The examples of one draw, as the buffer knows them."""

    iteration: int
    draw: int
    rows: int
    weights_from: int


class Span(NamedTuple):
    """A time in which a worker was at work, by the writer's clock, in seconds since 1970."""

    role: str
    call: str
    """The worker's method."""
    start: float
    end: float


class _Entry(BaseModel):
    number: int = 0
    """Its place in the journal, from 1."""
    writer_id: str = ""
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    spans: list[Span] = Field(default_factory=list, exclude_if=lambda spans: not spans)
    """Those that ended since the writer's entry before, whatever stage they belong to. New in format 3."""


class _Work(_Entry):
    iteration: int
    inputs: list[int] = []
    """The numbers of the entries that this was made from."""
    seconds: float = 0


class Shard(_Work):
    """One table's rows for the draws from `start` up to `stop`.

    Under `gate: proven`, those two count places in the gate's order of the held-out prompts.
    """

    kind: Literal["shard"] = "shard"
    table: Table
    start: int
    stop: int
    file: File
    rows: int
    dropped: dict[str, int] = {}
    dropped_file: File | None = None
    counts: dict[str, float] = {}
    """Sums over the rows, so that status reads no table."""
    cursor: dict[str, int] | None = None
    """For prompts and fixed examples: how many the run has taken from each source, these included."""
    groups: list[Group] = []
    """For examples under `select.refill`."""
    first_k: int = 0
    """Above 0 for samples and scores of a later round of `generate.adaptive`, which has only some of the draws."""
    wanting: list[int] = []
    """For scores under `generate.adaptive`: the draws of which the selector would keep nothing so far."""

    @property
    def draws(self) -> range:
        return range(self.start, self.stop)

    def overlaps(self, other: "Shard") -> bool:
        return self.start < other.stop and other.start < self.stop


class Images(_Work):
    """Images that the run had not stored yet. Tables refer to them by their hashes."""

    kind: Literal["images"] = "images"
    files: list[File]


class Joined(_Work):
    """Files of a growing source take part from this iteration on."""

    kind: Literal["joined"] = "joined"
    source: str
    files: list[Part]
    position: int
    """How many prompts the source had given before them."""

    @field_validator("files")
    @classmethod
    def _stay_inside_the_source(cls, files: list[Part]) -> list[Part]:
        for part in files:
            inside(part.file)
        return files


class Batched(_Work):
    """Under `select.refill`: the groups that an iteration trains on, and the buffer that it leaves."""

    kind: Literal["batched"] = "batched"
    groups: list[Group]
    waiting: list[Group]
    dropped: dict[str, int] = {}
    """Rows that left the buffer untrained, by reason."""


class Measured(_Work):
    """Log-probs that the loss needs, for the trainer's answers from `start` on. They precede the first step."""

    kind: Literal["measured"] = "measured"
    start: int
    file: File


class _Steps(_Work):
    steps_file: File
    """This iteration's steps so far."""
    steps: int
    """How many the weights have had, those of earlier iterations included."""


class Snapshot(_Steps):
    """The trainer, part of the way through an iteration."""

    kind: Literal["snapshot"] = "snapshot"
    resume_state: list[File]
    for_sampler: bool = Field(default=False, exclude_if=lambda for_sampler: not for_sampler)
    """Its files are only the model at the iteration's end, which a sampler that lags still needs."""


class Update(_Steps):
    """What is recorded of an iteration's training, with a checkpoint or without."""

    own_steps: int | None = None
    """Those of this iteration."""
    rows: int = 0
    """Answers, or pairs."""
    dropped: dict[str, int] = {}
    left_out: dict[str, list[Place]] = Field(default={}, exclude_if=lambda places: not places)
    """Which those were, by reason. An entry may have the counts alone."""
    loss: float | None = None
    figures: dict[str, float] = {}
    """Means over the steps."""
    reference: int | None = None
    """The iteration whose weights were the loss's reference."""
    fixed_only: str | None = None
    """Why none of its own iteration's answers was trained on, if it trained all the same, on `select.fixed`."""


class Updated(Update):
    """An iteration's training with no checkpoint. After a crash, its examples are trained on again."""

    kind: Literal["updated"] = "updated"


class Trained(Update):
    """A checkpoint."""

    kind: Literal["trained"] = "trained"
    weights: str
    """A SHA-256 of the model's tensors."""
    model: list[File]
    resume_state: list[File]
    skipped: str | None = None
    """Why its own iteration trained nothing, if it only saves the updates before it."""
    state_follows: str | None = Field(default=None, exclude_if=lambda prefix: prefix is None)
    """Where the ranks are still uploading the resume state. A `StateStored` names its files."""


class Skipped(_Work):
    """The iteration had nothing to train on."""

    kind: Literal["skipped"] = "skipped"
    reason: str


class Evaluated(_Work):
    kind: Literal["evaluated"] = "evaluated"
    split: Split
    evaluation: Evaluation
    verdict: Verdict | None = None
    again: bool = False
    """New figures for a checkpoint, because the run now measures in another way. Best is then compared with the
    starting model."""


Work = Annotated[
    Shard | Images | Joined | Batched | Measured | Updated | Trained | Skipped | Evaluated, Field(discriminator="kind")
]


class Parent(BaseModel):
    """Where a rerun branches off. The stage is the first that it does itself."""

    run: str = Field(pattern=f"^{RUN_NAME}$")
    iteration: int
    stage: Stage


class Reference(BaseModel):
    """What a `run:` location stood for when the run began, and so does from then on."""

    location: str
    use: Literal["model", "examples"]
    run: str = Field(pattern=f"^{RUN_NAME}$")
    iteration: int
    """The checkpoint, or the last iteration whose examples are meant."""
    first_iteration: int = 1
    files: list[File] = []
    """The checkpoint's, which they pin. With none, the model is `root`."""
    weights: str | None = None
    root: Fingerprint | None = None
    """The model, of no run's making, that all the training behind the checkpoint began with."""
    is_reward_model: bool = False


class Phase(BaseModel):
    """What a run has from the job that it is a phase of."""

    job: str
    name: str
    reserved: str = ""
    """The identities of the prompts that other phases hold out: 32 hexadecimal digits for each."""
    guards_from: str | None = Field(default=None, pattern=f"^{RUN_NAME}$")
    """The run that has the held-out scores of the job's starting model, measured as this one measures."""
    only_evaluates: bool = False
    """Whether it is such a run, and has nothing else to do."""

    @property
    def identities(self) -> set[bytes]:
        return {bytes.fromhex(self.reserved[start : start + 32]) for start in range(0, len(self.reserved), 32)}


class Opened(_Entry):
    """A writer starts the run, or takes it over."""

    kind: Literal["opened"] = "opened"
    format: int = FORMAT
    version: str
    writer: Writer
    recipe: dict[str, Any]
    fingerprints: dict[str, Fingerprint]
    """By recipe key."""
    parent: Parent | None = None
    inherited: list[Work] = []
    """In a rerun's first entry: what its parent had done before the branch, numbered from -1 down."""
    remeasure: list[int] = []
    """The checkpoints to evaluate again, because this writer measures in another way."""
    set_aside: list[int] = []
    """The entries that no longer count, because a reward's rules have changed since they were scored."""
    clock: datetime | None = None
    """What chat templates take for the present."""
    same_seeds: bool = False
    """Whether every checkpoint answers the held-out prompts with the same seeds. Before format 3 each had its own."""
    measure: Measure = "reward"
    earlier_data: list[Fingerprint] = []
    """What the inherited iterations drew from, and the rerun's recipe no longer names."""
    pruned: list[int] = []
    """The inherited checkpoints whose models had been pruned."""
    trains_reward_model: bool = Field(default=False, exclude_if=lambda trains: not trains)
    references: list[Reference] = Field(default=[], exclude_if=lambda references: not references)
    phase: Phase | None = Field(default=None, exclude_if=lambda phase: phase is None)
    """In the first entry only."""


class StateStored(_Entry):
    """The resume state that a checkpoint was committed without. It is empty if it was lost, and nothing needs it."""

    kind: Literal["state_stored"] = "state_stored"
    entry: int
    resume_state: list[File]


class Released(_Entry):
    """A checkpoint's or snapshot's resume state is no longer needed, and its files are deleted."""

    kind: Literal["released"] = "released"
    entry: int


class Pruned(_Entry):
    """Files that nothing needs are deleted. A writer goes on past a prune's entry, unless that `stops` it."""

    kind: Literal["pruned"] = "pruned"
    format: int = FORMAT
    """The run's last writer may have been an older version, which must not read on."""
    pruned: list[int] = []
    """The iterations whose models go."""
    leftovers: list[str] = []
    stops: str | None = None
    """The writer that seemed dead, and whose uploads may be among the leftovers."""


class Repaired(_Entry):
    """`ratchet repair` has dealt with damage. It deletes nothing, and no earlier writer can commit after it."""

    kind: Literal["repaired"] = "repaired"
    format: int = FORMAT
    broken: list[int] = []
    """The entries just before it that could not be read. They stay where they are, and never count."""
    remade: dict[str, File] = {}
    """By the key of a damaged file, the one that takes its place."""
    set_aside: list[int] = []
    """The entries whose files are damaged, and whose work the next writer does again."""
    released: list[int] = []
    """The entries whose resume state is damaged, and can be done without."""
    pruned: list[int] = []
    """The iterations whose models are gone, and are needed no more."""


class Broken(_Entry):
    """Never stored. It keeps the place of an entry that a repair has found `broken`."""

    kind: Literal["broken"] = "broken"


class Closed(_Entry):
    """The writer leaves."""

    kind: Literal["closed"] = "closed"
    state: Ending
    message: str | None = None


Entry = Annotated[
    Opened
    | Shard
    | Images
    | Joined
    | Batched
    | Measured
    | Snapshot
    | Updated
    | Trained
    | Skipped
    | Evaluated
    | StateStored
    | Released
    | Pruned
    | Repaired
    | Broken
    | Closed,
    Field(discriminator="kind"),
]
