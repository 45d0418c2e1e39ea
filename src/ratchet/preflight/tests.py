"""Whether the rows hold tests that a `code` reward can use."""

from collections.abc import Iterable

from ratchet.errors import InputError
from ratchet.recipe.rewards import AnyReward, CodeReward
from ratchet.records import Prompt
from ratchet.score.code.reward import tests_of
from ratchet.score.code.suites import BadTests, cells_of_tests

ROWS_READ = 20
"""In full. Of the rest it is only asked whether they have tests."""


def check_tests(reward: AnyReward, prompts: Iterable[Prompt], where: str) -> list[str]:
    """Refuses rows of which none can be scored, and warns of some that cannot."""
    if not isinstance(reward, CodeReward):
        return []
    lacking, read, faults = list[Prompt](), 0, list[str]()
    for prompt in prompts:
        if not cells_of_tests(prompt, reward.tests):
            lacking.append(lacking[0] if lacking else prompt)
        elif read < ROWS_READ:
            read += 1
            try:
                tests_of(prompt, reward.tests)
            except BadTests as error:
                faults.append(f"the tests of {prompt.prompt_id} {error}")
    if lacking and not read:
        named = f" in '{reward.tests}'" if reward.tests else ""
        raise InputError(
            f"The reward '{reward.name}' needs tests, and {where} has none{named}. "
            f"Its columns: {', '.join(lacking[0].row)}. Name the right one in the reward's tests."
        )
    if faults and len(faults) == read:
        raise InputError(f"The reward '{reward.name}' cannot score {where}: {faults[0]}.")
    warnings = [f"Responses will be unscored, because {fault}." for fault in faults[:1]]
    if lacking:
        warnings.append(
            f"{len(lacking):,} of the prompts of {where} have no tests, so their responses will be unscored."
        )
    return warnings
