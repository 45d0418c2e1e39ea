"""A job with phases: which of its runs comes next, and what each takes from the others."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import chain

from ratchet.blend.pool import identities
from ratchet.errors import InputError
from ratchet.estimate.work import Facts
from ratchet.files.read import quietly
from ratchet.history import plan
from ratchet.history.branch import Branch
from ratchet.history.guards import measurement
from ratchet.history.job_reruns import branch_of
from ratchet.history.measure import roles_of
from ratchet.history.passes import with_iterations
from ratchet.history.references import left_behind, passed_over, reference_in, state_of
from ratchet.history.state import State
from ratchet.loop.driver import require_no_writer
from ratchet.loop.opening import opening_entry
from ratchet.preflight.check import Findings, check
from ratchet.preflight.fit import phases_of, with_user_code
from ratchet.preflight.inputs import Inputs, read_held_out
from ratchet.preflight.phases import ResolvedPhase, unused_by_all
from ratchet.preflight.references import fetched
from ratchet.preflight.reserved import require_untrained
from ratchet.preflight.sizes import data_of, facts_before_data, gather_facts
from ratchet.recipe import Recipe
from ratchet.recipe.limits import require_workable_sizes
from ratchet.recipe.phases import in_phase, job_settings
from ratchet.recipe.references import namings
from ratchet.runtime.workers import start_workers
from ratchet.store import heartbeat
from ratchet.store.entries import ENDED, Opened, Phase
from ratchet.store.jobs import JobRecord, PhaseRecord, read_job, write_job
from ratchet.store.journal import Journal, require_run_name, run_folder
from ratchet.store.objects import Store
from ratchet.urls import RUN

log = logging.getLogger(__name__)


@dataclass
class Step:
    """A run to start or resume."""

    recipe: Recipe
    phase: Phase | None = None
    """None if it has begun."""
    branch: Branch | None = None

    @property
    def run(self) -> str:
        return self.recipe.name or ""


@dataclass
class Checked:
    phase: ResolvedPhase
    recipe: Recipe
    """With its references resolved."""
    facts: Facts | None = None
    inputs: Inputs | None = None
    findings: Findings | None = None
    """None if its data is yet to be made by an earlier phase."""


class JobDriver:
    def __init__(
        self,
        recipe: Recipe,
        name: str,
        store: Store,
        attach: Callable[[Recipe], Recipe],
        rerun: JobRecord | None = None,
    ) -> None:
        """`attach` fills in endpoint blocks. `rerun` is the record of a job that branches from another."""
        self.name, self.store, self.folder, self._attach = name, store, run_folder(store, name), attach
        if Journal(self.folder, up_to_damage=True).stored:
            raise InputError(f"There is a run '{name}' already, which has no phases. Give another --name.")
        self._saved = read_job(self.folder)
        origin = self._saved or rerun or JobRecord(recipe={}, phases=[])
        self._borrowed = {phase: run for phase, run in origin.runs.items() if run != f"{name}.{phase}"}
        self.phases = phases_of(recipe, name, origin)
        for phase in self.phases:
            require_run_name(phase.run + ".start" * bool(phase.recipe.evaluate.guards))
        self.notices = list(unused_by_all(recipe, self.phases))
        records = [_record_of(phase) for phase in self.phases]
        self._record = origin.model_copy(update={"recipe": job_settings(recipe), "phases": records})
        self._states: dict[str, State] = {}
        self._ended: set[str] = set()
        """The runs that will train no more. After a repair, one may still have to evaluate."""
        self._held_out: dict[str, set[bytes]] = {}

    @contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """Gives what to call when a phase has been opened. A job that is refused before that leaves nothing behind."""

        @cache
        def begin() -> None:
            self._save()
            stack.enter_context(heartbeat.beating(self.folder, heartbeat.new_writer()))

        with ExitStack() as stack:
            yield begin

    def _save(self) -> None:
        if self._saved != self._record:
            write_job(self.folder, self._record)
            self._saved = self._record

    def steps(self) -> Iterator[Step]:
        """The runs that have work left. Each must have ended before the next is asked for."""
        left = self._left()
        if self._saved != self._record:
            for notice in self.notices:
                log.warning("%s", notice)
            for phase in left[1:]:  # the first is checked as it starts
                log.info("Checking the phase '%s'.", phase.name)
                self._check(phase, for_the_command=False)
        for phase in left:
            yield from [Step(phase.recipe)] if self._states[phase.run].opened else self._first_steps(phase)
            self._states[phase.run] = state = state_of(self.store, phase.run)
            if not (state.closed and state.closed.state in ENDED):
                return
            self._ended.add(phase.run)
            if not state.best:
                log.warning("%s", passed_over(phase.name))
        self._save()

    def dry_run(self) -> bool:
        """Refuses what `steps` would, and returns whether there is work left."""
        for phase in (left := self._left()):
            if not self._states[phase.run].opened:
                self._check(phase, for_the_command=False)
        return bool(left)

    def _left(self) -> list[ResolvedPhase]:
        for phase in self.phases:
            journal = Journal(self.store / phase.run)
            self._states[phase.run] = State().apply(journal.entries)
            if phase.name not in self._borrowed:
                require_no_writer(journal, self._states[phase.run])
        return self._review()

    def check(self) -> Iterator[Checked]:
        """What `ratchet check` shows of each phase."""
        self._states = {phase.run: State().apply(Journal(self.store / phase.run).entries) for phase in self.phases}
        self._review()
        earlier: list[Checked] = []
        for phase in self.phases:
            earlier.append(self._check(phase, for_the_command=True, earlier=earlier))
            yield earlier[-1]

    def _review(self) -> list[ResolvedPhase]:
        """Refuses the changes that the work so far does not allow. Returns the phases that have work left."""
        self._ended, self._held_out = set(), {}
        idle, trained_on = set[str](), dict[str, Inputs | None]()
        for phase in self.phases:
            if not (state := self._states[phase.run]).opened:
                continue
            self._require_its_own(phase, state)
            self._require_settled_inputs(phase, state)
            with self._inputs(phase, state.phase) as (recipe, inputs):
                opening_entry(recipe, inputs, state, None, self.store.url)
            self._held_out[phase.run] = inputs.reserved
            ending = plan.ending(state, with_iterations(recipe, state))
            is_borrowed = phase.name in self._borrowed
            if is_borrowed and not ending and state.closed and state.closed.state in ENDED:
                raise InputError(f"The phase '{phase.name}' is the run '{phase.run}' of another job. Extend it there.")
            if is_borrowed or ending in ENDED:
                self._ended.add(phase.run)
            if is_borrowed or (ending in ENDED and plan.is_over(state, recipe)):
                idle.add(phase.run)
            trained_on[phase.run] = None if phase.run in self._ended else inputs
        self._read_held_out()
        for phase in self.phases:
            if not self._states[phase.run].opened and phase.run in self._held_out:
                for run, remaining in trained_on.items():
                    if run not in self._ancestors(phase, "examples"):
                        with in_phase(phase.name):
                            require_untrained(self._held_out[phase.run], self.store / run, self._states[run], remaining)
        return [phase for phase in self.phases if phase.run not in idle]

    def _require_its_own(self, phase: ResolvedPhase, state: State) -> None:
        if phase.name not in self._borrowed and not ((known := state.phase) and known.job == self.name):
            raise InputError(f"There is a run '{phase.run}' already, which is not this job's. Give another --name.")

    def _require_settled_inputs(self, phase: ResolvedPhase, state: State) -> None:
        """A reference is resolved once, so more work in an earlier phase would never reach this one."""
        names = {each.run: each.name for each in self.phases}
        for naming in namings(phase.recipe):
            if naming.run not in names:
                continue
            known, earlier = reference_in(state, naming.location, naming.use), self._states[naming.run]
            if naming.run not in self._ended and not (known and naming.iteration is not None):
                raise InputError(
                    f"The phase '{phase.name}' has begun, so it cannot build on more work in the phase "
                    f"'{names[naming.run]}'. Undo that change; --set phases.NAME.iterations=N extends one phase alone. "
                    f"Or give '{phase.name}', and each later phase that has begun, a new name: they then start afresh."
                )
            if known and naming.use == "model" and naming.iteration is None and known.iteration != earlier.best:
                log.warning("%s", left_behind(phase.name, naming.run, known.iteration, earlier.best))

    def _read_held_out(self) -> None:
        for phase in self.phases:
            if phase.run not in self._held_out and not self._awaits_data(phase):
                with self._fetched(phase) as recipe, in_phase(phase.name), quietly():
                    pools = read_held_out(recipe, State()).values()
                    self._held_out[phase.run] = identities(chain.from_iterable(pools))

    def _first_steps(self, phase: ResolvedPhase) -> Iterator[Step]:
        """With guards, the job's starting model is first measured as this phase measures, unless it has been."""
        self._read_held_out()
        entry, branch = self._entry(phase), branch_of(self._record, phase.name, self.store)
        earlier = [each for each in self.phases if each.run in self._ancestors(phase, "model")]
        if phase.recipe.evaluate.guards and earlier:
            with self._inputs(phase, entry) as (recipe, inputs):
                wanted = measurement(opening_entry(recipe, inputs, State(), None, self.store.url))
            inherited_from = branch.state.phase.guards_from if branch and branch.state.phase else None
            measured = {run: state_of(self.store, run).opened for run in (earlier[0].run, inherited_from) if run}
            entry.guards_from = next((run for run, opened in measured.items() if _fits(opened, wanted)), None)
            if not entry.guards_from:
                entry.guards_from = f"{phase.run}.start"
                changes = {"name": entry.guards_from, "model": f"{RUN}{earlier[0].run}@0", "trackers": []}
                yield Step(phase.recipe.model_copy(update=changes), entry.model_copy(update={"only_evaluates": True}))
        yield Step(phase.recipe, entry, branch)

    def _entry(self, phase: ResolvedPhase) -> Phase:
        others = set[bytes]().union(*self._held_out.values()) - self._held_out.get(phase.run, set())
        return Phase(job=self.name, name=phase.name, reserved=b"".join(sorted(others)).hex())

    def _ancestors(self, phase: ResolvedPhase, use: str) -> set[str]:
        """The runs of the job behind its starting model, or behind its sources."""
        by_run = {each.run: each for each in self.phases}
        named = [each for each in namings(phase.recipe) if each.use == use and (use != "model" or each.key == "model")]
        direct = {each.run for each in named if each.run in by_run}
        return direct.union(*(self._ancestors(by_run[run], use) for run in direct))

    def _awaits_data(self, phase: ResolvedPhase) -> bool:
        return bool(self._ancestors(phase, "examples") - self._ended)

    def _check(self, phase: ResolvedPhase, for_the_command: bool, earlier: Sequence[Checked] = ()) -> Checked:
        """`ratchet check` calls the user's functions, and uses no cluster. A job does the opposite."""
        if not (state := self._states[phase.run]).opened:
            with in_phase(phase.name):
                require_workable_sizes(phase.recipe)
        if self._awaits_data(phase):
            sources = self._ancestors(phase, "examples")
            makers = [(each.recipe, each.facts) for each in earlier if each.phase.run in sources and each.facts]
            with self._fetched(phase) as recipe, in_phase(phase.name):
                return Checked(phase, recipe, facts_before_data(recipe, makers) if makers else None)
        with self._inputs(phase, state.phase or self._entry(phase)) as (recipe, inputs), in_phase(phase.name):
            recipe = self._attach(recipe)
            handover = None if for_the_command else self.folder / f"handover/{heartbeat.new_writer().id}"
            with start_workers(recipe, inputs.models, roles_of(recipe), handover) as workers:
                found = check(recipe, inputs, workers, False, calls_functions=for_the_command)
                data = data_of(inputs, found.previews) if for_the_command else None
                facts = gather_facts(recipe, inputs.models, workers, data) if data else None
                return Checked(phase, recipe, facts, inputs, found)

    @contextmanager
    def _inputs(self, phase: ResolvedPhase, entry: Phase | None) -> Iterator[tuple[Recipe, Inputs]]:
        with self._fetched(phase) as recipe:
            with in_phase(phase.name):
                inputs = Inputs(recipe, self._states[phase.run], weights=False, phase=entry)
            yield recipe, inputs

    @contextmanager
    def _fetched(self, phase: ResolvedPhase) -> Iterator[Recipe]:
        """Without weights. Errors from within the block are left as they are."""
        state = self._states[phase.run]
        with ExitStack() as stack:
            with in_phase(phase.name):
                reading = fetched(with_user_code(phase.recipe), self.store.url, state, False, self._stand_ins())
                recipe, _ = stack.enter_context(reading)
            recipe._clock = state.clock or datetime.now().astimezone()
            yield recipe

    def _stand_ins(self) -> dict[str, str]:
        """For each phase that has yet to end, the model that it starts from: the tokenizer and shape are the same."""
        return {phase.run: phase.recipe.model for phase in self.phases if phase.run not in self._ended}


def _record_of(phase: ResolvedPhase) -> PhaseRecord:
    names = [each.location for each in namings(phase.recipe) if each.use == "model"]
    return PhaseRecord(name=phase.name, run=phase.run, trains_policy=phase.trains_policy, names=names)


def _fits(opened: Opened | None, wanted: object) -> bool:
    return opened is not None and measurement(opened) == wanted
