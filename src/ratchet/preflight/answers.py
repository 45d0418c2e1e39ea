"""Whether the rows hold references that a `choice` or `json` reward can use."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ratchet.errors import InputError
from ratchet.files.cells import brief
from ratchet.recipe.rewards import AnyReward, ChoiceReward, JsonReward
from ratchet.records import Prompt
from ratchet.score.words.options import options_of, right_option

_ROWS_READ = 200


def check_references(reward: AnyReward, prompts: Iterable[Prompt], where: str) -> list[str]:
    """Refuses rows of which none of the first can be scored, and warns of some that cannot."""
    if not (isinstance(reward, ChoiceReward) or (isinstance(reward, JsonReward) and reward.reference)):
        return []
    first = list(islice((each for each in prompts if each.answer is not None), _ROWS_READ))
    found = map(_of_a_choice, first) if isinstance(reward, ChoiceReward) else _of_json(reward, first)
    faults = [
        f"the reference of {each.prompt_id}, {brief(each.answer)}, {fault}"
        for each, fault in zip(first, found, strict=True)
        if fault
    ]
    if faults and len(faults) == len(first):
        raise InputError(f"The reward '{reward.name}' cannot score {where}: {faults[0]}.")
    return [
        f"Of the first {len(first)} prompts of {where}, {len(faults)} cannot earn '{reward.name}': {each}."
        for each in faults[:1]
    ]


def _of_a_choice(prompt: Prompt) -> str | None:
    if right_option(prompt.answer or "", options_of(prompt)) is not None:
        return None
    return "names no one option of its prompt. Name the options in the source's columns.choices, or use match"


def _of_json(reward: JsonReward, prompts: list[Prompt]) -> Iterator[str | None]:
    from ratchet.score.json import JsonVerifier, as_reference, comparable  # jsonschema is slow to import

    verifier = JsonVerifier(reward)
    for prompt in prompts:
        if (reference := as_reference(prompt.answer or "")) is None:
            yield "is no JSON object or list. Mend it, or set the reward's reference to false"
        else:
            yield (
                None
                if verifier.fits(reference) or verifier.fits(comparable(reference))
                else "does not fit the schema. Mend one of the two"
            )
