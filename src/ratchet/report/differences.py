"""The settings that set some runs apart."""

from collections.abc import Sequence
from typing import NamedTuple

from ratchet.report import origin
from ratchet.report.comparable import differences
from ratchet.report.overview import Overview
from ratchet.store.entries import Fingerprint


class Value(NamedTuple):
    text: str | None
    """None where the run has no such setting."""
    is_default: bool = False


def chosen_differences(runs: Sequence[Overview]) -> dict[str, list[Value]]:
    """By key. The defaults that only come with another choice, such as a reward's kind, are left out."""
    defaults = [_defaults(run) for run in runs]
    table = {
        key: [Value(text, key in own) for text, own in zip(texts, defaults, strict=True)]
        for key, texts in differences([origin.settings(run.recipe) for run in runs]).items()
    }
    table = {key: values for key, values in table.items() if any(text and not usual for text, usual in values)}
    # Files are shown by name alone, and two of one name may differ.
    for key, digests in differences([_contents(run) for run in runs]).items():
        names = [origin.shareable(each.location) if (each := _known(run).get(key)) else None for run in runs]
        if len(set(zip(names, digests, strict=True))) > len(set(names)):
            table[f"{key} (content)"] = [Value(each) for each in digests]
    return table


def _defaults(run: Overview) -> set[str]:
    return {
        key
        for key, section, name, declared in run.recipe.walk()
        if name != "kind" and getattr(section, name) == declared.get_default(call_default_factory=True)
    }


def _known(run: Overview) -> dict[str, Fingerprint]:
    assert run.state.opened
    return run.state.opened.fingerprints


def _contents(run: Overview) -> dict[str, str]:
    return {key: each.digest[:12] for key, each in _known(run).items() if origin.is_local(each.location)}
