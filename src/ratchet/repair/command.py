"""`ratchet repair`: lets a damaged run go on, and deletes nothing. All that it does is committed by one entry."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ratchet.errors import DamagedError, RatchetError, TransientError
from ratchet.history import damage, plan
from ratchet.history.pins import pins
from ratchet.history.rerun_advice import rerun_without
from ratchet.history.state import State
from ratchet.loop.driver import require_no_writer
from ratchet.loop.shards import another_key
from ratchet.recipe import Recipe
from ratchet.repair.remake import Attach, Remaker
from ratchet.store.contents import Named, locate, named_files, replace_files
from ratchet.store.entries import REPAIRER, Evaluated, Measured, Repaired, Snapshot, Trained
from ratchet.store.journal import (
    LENGTH_KEY,
    Journal,
    TakenOver,
    entry_contents,
    entry_key,
    existing_journal,
    known_length,
    no_such_run,
    parse_entries,
    run_folder,
)
from ratchet.store.objects import Store
from ratchet.store.packs import read_packs


@dataclass
class Repair:
    """What a repair has found, and has done or would do. Files are given by their locations."""

    run: str
    broken: list[int] = field(default_factory=list)
    """The last entries, which cannot be read or are gone. Their work is done again."""
    restored: list[str] = field(default_factory=list)
    """Files that only repeat what the journal holds."""
    remade: dict[str, str] = field(default_factory=dict)
    """With how each was made."""
    differing: list[str] = field(default_factory=list)
    """Those of them whose bytes are not the lost file's."""
    redone: list[str] = field(default_factory=list)
    """Files whose work is left to the next resume."""
    unneeded: list[str] = field(default_factory=list)
    """Resume states and models that would only have been deleted."""
    lost: dict[str, str] = field(default_factory=dict)
    """With why each cannot be made again."""
    needed: list[str] = field(default_factory=list)
    """Those of them without which the run cannot go on."""
    rerun: str | None = None
    """Then, the command that gives up least."""
    model: str | None = None
    """Then too, the folder of the best checkpoint that is still whole."""
    reruns: list[str] = field(default_factory=list)
    """The other runs that inherit a damaged file."""


def repair(store: Store, name: str, dry_run: bool, attach: Attach = lambda recipe: recipe) -> Repair:
    result = _Repairer(folder := run_folder(store, name), dry_run, attach).repair()
    result.model = _best_whole_model(folder) if result.needed else None
    return result


def _best_whole_model(folder: Store) -> str | None:
    """By the entries after a damaged one too, which no other command reads."""
    entries = parse_entries(folder, entry_contents(folder, {})).values()
    models = {each.iteration: each.model for each in entries if isinstance(each, Trained)}
    judged = (each for each in entries if isinstance(each, Evaluated) and each.split == "eval")
    rewards = {each.iteration: each.evaluation.reward for each in judged if each.evaluation.reward is not None}
    for iteration in sorted(rewards.keys() & models, key=lambda each: (-rewards[each], each)):
        with suppress(DamagedError):
            for file in models[iteration]:
                folder.check(file)
            return locate(folder, min(models[iteration], key=lambda file: file.key.count("/"))).rpartition("/")[0]
    return None


class _Repairer:
    def __init__(self, folder: Store, dry_run: bool, attach: Attach) -> None:
        self._folder, self._dry_run, self._attach = folder, dry_run, attach
        self._result, self._entry = Repair(folder.name), Repaired()
        self._length = self._check_caches()  # before the journal is read, since a writer may add to it
        self._journal = Journal(folder, up_to_damage=True)
        self._state = State().apply(self._journal.entries)
        self._remakers: dict[str, Remaker] = {}
        self._made: set[str] = set()

    def repair(self) -> Repair:
        journal, result, entry = self._journal, self._result, self._entry
        if not (journal.stored or self._length):
            raise no_such_run(self._folder.parent, result.run)
        found = self._damaged_files()
        if not (journal.stored and journal.pass_over_broken_end()):
            where = self._folder.locate(entry_key(min(journal.damage)) if journal.stored else "journal")
            rerun = rerun_without(self._state, self._folder, found) if self._state.opened else None
            return Repair(result.run, lost={where: "All later work rests on it."}, needed=[where], rerun=rerun)

        require_no_writer(journal, self._state)
        self._restore_from_packs()
        entry.broken = list(journal.damage)
        result.broken = [*entry.broken, *range(journal.stored + 1, self._length + 1)]
        with suppress(RatchetError):  # another run's damage is for its own repair
            pinned = pins(self._folder) if found else {}
            result.reruns = sorted({run for each in found for run in pinned.get(each.file.key, ())})
        lost = self._remake(found)
        self._give_up(lost)
        lost = [each for each in lost if self._where(each) in result.lost]
        if (result.broken or result.restored or len(lost) < len(found)) and not self._dry_run:
            is_overtaken = not journal.append_next(entry, REPAIRER)
        else:
            is_overtaken = bool(found) and journal.has_grown()
        # The newcomer may have deleted those files, and rightly. To a prune, what was made here is a leftover.
        if is_overtaken:
            raise TakenOver(f"Another process has written to '{result.run}' meanwhile. Repair it again.")
        if lost:
            self._find_way_on(lost)
        return result

    def _check_caches(self) -> int:
        """The repair's entry writes them anew. Returns how many entries there have been, at least."""
        keys, length = [key for key, pack in read_packs(self._folder).items() if pack is None], 0
        try:
            length = known_length(self._folder)
        except DamagedError:
            keys.append(LENGTH_KEY)
        self._result.restored += map(self._folder.locate, keys)
        return length

    def _restore_from_packs(self) -> None:
        for number, (own, copy) in self._journal.differing_from_packs().items():
            self._result.restored.append(self._folder.locate(entry_key(number)))
            if not self._dry_run:
                self._folder.write(entry_key(number), copy)  # first, since no other write passes a damaged entry 1
                if own:
                    self._folder.write(another_key(f"damaged/{number:06d}.json"), own)

    def _damaged_files(self) -> list[Named]:
        kept = [each for each in named_files(self._journal.entries) if not each.is_deleted]
        return [
            each
            for each, _ in damage.unless_pruned(self._folder, self._journal.entries, damage.damaged(self._folder, kept))
        ]

    def _remake(self, lost: list[Named]) -> list[Named]:
        """In rounds, because a table may be made from another that was lost. Returns the files that remain so."""
        with ExitStack() as workers:
            while len(remaining := [each for each in lost if not self._make(each, workers)]) < len(lost):
                lost = remaining
        return lost

    def _make(self, lost: Named, workers: ExitStack) -> bool:
        result, where, home = (
            self._result,
            self._where(lost),
            self._remaker(lost.file.run or self._folder.name, workers),
        )
        result.lost[where] = "Nothing that is stored can make it again."
        for way in home.ways(lost):
            try:
                for source in (each for each in way.sources if each.key not in self._made):
                    home.folder.check(source)
                content = b"" if self._dry_run else way.make()
            except TransientError:
                raise
            except RatchetError as error:
                if not isinstance(error, DamagedError):
                    result.lost[where] = str(error)
                continue
            if not self._dry_run:
                file = self._entry.remade[lost.file.key] = self._folder.write(another_key(lost.file.key), content)
                result.differing += [where] * (file.sha256 != lost.file.sha256)
            self._made.add(lost.file.key)
            result.remade[where] = way.how
            del result.lost[where]
            return True
        return False

    def _remaker(self, run: str, workers: ExitStack) -> Remaker:
        """It finds what has been made so far, which is in this run's folder."""
        if run not in self._remakers:
            journal = existing_journal(self._folder.parent, run, up_to_damage=True)
            self._remakers[run] = Remaker(journal.folder, State().apply(journal.entries), self._attach, workers)
        ours = {key: file.model_copy(update={"run": self._folder.name}) for key, file in self._entry.remade.items()}
        replace_files(list(self._remakers[run].state.numbered.values()), ours)
        return self._remakers[run]

    def _give_up(self, lost: Sequence[Named]) -> None:
        """What a resume can do again by itself, and what it would only have deleted."""
        state, entry, result = self._state, self._entry, self._result
        entry.set_aside = sorted(plan.can_be_done_again(state, {each.entry.number for each in lost}))
        broken = {each.entry.number for each in lost if each.field == "resume_state"} | set(entry.set_aside)
        # A snapshot cannot go on without the log-probs from before its first step.
        unmeasured = {
            each.iteration for number in entry.set_aside if isinstance(each := state.numbered[number], Measured)
        }
        entry.released = [
            number
            for number, each in state.resumable.items()
            if (number in broken and (isinstance(each, Snapshot) or each in plan.unneeded_resume_states(state)))
            or (isinstance(each, Snapshot) and each.iteration in unmeasured)
        ]
        keys = {each.file.key for each in lost}
        unneeded = sorted(plan.unneeded_checkpoints(state, keep=0))
        is_gone = any if result.broken else all  # a lost entry may have been that of a prune, which was cut short
        entry.pruned = [each for each in unneeded if is_gone(file.key in keys for file in state.trained[each].model)]
        given_up = {each.file.key for each in named_files([*self._journal.entries, entry]) if each.is_deleted}
        for named in (each for each in lost if each.file.key in given_up):
            del result.lost[where := self._where(named)]
            (result.unneeded if isinstance(named.entry, Trained) else result.redone).append(where)

    def _find_way_on(self, lost: Sequence[Named]) -> None:
        state = self._state.apply([self._entry])
        assert state.opened
        needed = {each.file.key for each in damage.needed_files(state, Recipe.model_validate(state.opened.recipe))}
        self._result.needed = [self._where(each) for each in lost if each.file.key in needed]
        if self._result.needed:
            self._result.rerun = rerun_without(state, self._folder, lost)

    def _where(self, named: Named) -> str:
        return locate(self._folder, named.file)
