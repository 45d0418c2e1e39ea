"""The report as Chromium lays it out: on a phone, on paper, in the dark, and with text that runs right to left."""

import io
from pathlib import Path

import pytest
from PIL import Image, ImageStat

from ratchet import open_run, run_recipe
from tests.report.stored import store_run
from tests.support.browser import browser_page
from tests.support.phases import with_phases

pytestmark = pytest.mark.slow

PHONE, LAPTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
PAPER = {"width": 688, "height": 1016}
"""A4, within the page's margins."""
ARABIC, HEBREW, CODE = "Q: كم يساوي اثنان زائد اثنين؟", "התשובה היא ארבע.", "print(2 + 2)"
LONG = "a-source-with-a-long-name-" + "x" * 60

OUTSIDE = """() => [...document.body.querySelectorAll("*")]
    .filter(each => each.checkVisibility() && each.getBoundingClientRect().right > innerWidth + 1)
    .map(each => each.outerHTML.slice(0, 120))"""
LOWEST_CONTRAST = """() => {
    const parts = colour => colour.match(/[\\d.]+/g).map(Number)
    const linear = part => (part /= 255) <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4
    const light = colour => [0.2126, 0.7152, 0.0722]
        .reduce((sum, share, at) => sum + share * linear(parts(colour)[at]), 0.05)
    const behind = each => parts(getComputedStyle(each).backgroundColor)[3] === 0
        ? behind(each.parentElement) : getComputedStyle(each).backgroundColor
    return Math.min(...[...document.body.querySelectorAll("*")].filter(each => each.innerText?.trim())
        .map(each => light(getComputedStyle(each).color) / light(behind(each)))
        .map(ratio => Math.max(ratio, 1 / ratio)))
}"""
PLACE_OF = """(element, word) => {
    const text = element.firstChild, at = text.data.indexOf(word), range = new Range()
    range.setStart(text, at), range.setEnd(text, at + word.length)
    const box = range.getBoundingClientRect(), line = element.getBoundingClientRect()
    return {left: box.left - line.left, right: line.right - box.right}
}"""


def held_out(right_by_iteration):
    def answers(iteration, number):
        reward = float(number < right_by_iteration[iteration])
        said = {"response": f"{HEBREW}\n{CODE}\n{'y' * 300}", "source": LONG if number % 2 else "other"}
        return [said | {"reward": reward, "prompt": f"{ARABIC} {number}"} for _ in range(2)]

    return answers


def single(_):
    wide = ["evaluate.n=2", "evaluate.pass_at=[1,2]", "evaluate.majority=true"]
    store_run(overrides=wide, held_out=held_out([2, 5, 1, 7]), tested=held_out([2, 0, 0, 6]), source=LONG)
    open_run("demo").report("page.html")
    return ["0.250 → 0.875"]


def comparison(_):
    names = [f"a-sweep-with-a-long-name.learning_rate-{rate}" for rate in range(1, 9)]
    for rate, name in enumerate(names, 1):
        scores = held_out([2, 40 if rate == 2 else 4])
        overrides = [f"train.learning_rate={rate}e-5", f"seed={rate}", f"train.batch_size={8 * rate}", "evaluate.n=2"]
        store_run(name, overrides, held_out=scores, tested=scores, entropy=(1,), size=40)
    first, *others = map(open_run, names)
    first.report("page.html", *others)
    return [f"Winner: {names[1]}.", "0.050 → 0.100"]


def job(recipe):
    warm = {"name": "warm", "iterations": 3, "evaluate": {"gate": "off"}, "data": {"prompts_per_iteration": 4}}
    run_recipe(with_phases(recipe, warm, {"name": "rl"})).report("page.html")
    return ["The job's best model is", " → "]


def brightness(element):
    return ImageStat.Stat(Image.open(io.BytesIO(element.screenshot())).convert("L")).median[0]


def show(page, size, media="screen", theme="light"):
    page.set_viewport_size(size)
    page.emulate_media(media=media, color_scheme=theme)
    page.goto(Path("page.html").absolute().as_uri())


def check_on_a_phone(page, results):
    show(page, PHONE)
    for words in results:
        box = page.get_by_text(words).locator("visible=true").first.bounding_box()
        assert box["y"] + box["height"] < PHONE["height"], words
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate(OUTSIDE) == []
    shrunk_to = page.locator("picture img").first.evaluate("each => each.width / each.naturalWidth")
    assert shrunk_to > 0.9, "the plot's labels are too small to read"


def check_on_paper(page):
    show(page, PAPER, "print", "dark")
    assert page.evaluate(OUTSIDE) == []
    folded = page.locator("details:not([open]) > :not(summary)")
    assert folded.count() and folded.evaluate_all("all => all.every(each => each.checkVisibility())")
    coloured = page.locator(".swatch, td.bar div, tr.best td")
    assert set(coloured.evaluate_all("all => all.map(each => getComputedStyle(each).printColorAdjust)")) == {"exact"}
    assert "★" in page.locator("tr.best .index").first.evaluate("each => getComputedStyle(each, '::after').content")
    assert min(brightness(page.locator(each).first) for each in ("h1", "picture img")) > 240


def check_in_both_themes(page):
    for theme, shades in {"dark": range(40), "light": range(240, 256)}.items():
        show(page, LAPTOP, theme=theme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5, theme
        assert all(brightness(page.locator(each).first) in shades for each in ("h1", "picture img", "figure img"))


def check_directions(page):
    def place(line, word):
        return page.get_by_text(line).first.evaluate(PLACE_OF, word)

    assert place(ARABIC, "كم")["right"] < place(ARABIC, "اثنين")["right"] < 400
    assert place(HEBREW, "התשובה")["right"] < 2 and place(HEBREW, ".")["left"] < place(HEBREW, "ארבע")["left"]
    assert place(CODE, "print")["left"] < 2


@pytest.mark.parametrize("write", [single, comparison, job])
def test_a_report_reads_well_on_a_phone_on_paper_and_in_the_dark(stand_in_recipe, write):
    results = write(stand_in_recipe)
    with browser_page() as page:
        check_on_a_phone(page, results)
        check_on_paper(page)
        check_in_both_themes(page)
        assert page.evaluate(OUTSIDE) == []
        if write is single:
            check_directions(page)
        if write is comparison:
            show(page, LAPTOP)  # from the top again
            assert 0 < page.get_by_text("train.learning_rate").first.bounding_box()["y"] < 1.5 * LAPTOP["height"]
