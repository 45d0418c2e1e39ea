"""The manual's links lead somewhere, and its recipes load."""

import re
from pathlib import Path

from ratchet import load_recipe

ROOT = Path(__file__).resolve().parents[1]
README, INDEX = ROOT / "README.md", ROOT / "docs/README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page in (README, *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_and_the_index_lead_to_every_page():
    for start in (README, INDEX):
        assert not set(PAGES) - {start} - {target for target, _ in links(start)}


def test_every_whole_recipe_of_a_how_to_loads():
    pages = "".join(page.read_text() for page in PAGES if page.parent.name == "how-to")
    recipes = re.findall(r"```yaml\n(model: .*?)```", pages, re.DOTALL)
    assert {load_recipe(text).train.loss for text in recipes} == {"sft", "grpo"}
