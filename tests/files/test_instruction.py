import pytest

from ratchet.blend.hold_out import hold_out
from ratchet.blend.pool import Pool, identities, read_pools
from ratchet.errors import InputError
from ratchet.files.examples import fixed_examples
from tests.support.data import read_rows, settings, write_rows
from tests.support.sources import pool, prompts


def asked(row, instruction):
    [prompt] = prompts(write_rows("rows.jsonl", [row]), instruction=instruction)
    return prompt


def test_columns_are_filled_in_and_all_other_braces_stay():
    row = {"question": "{n}?", "Context": "{prompt}", "meta": {"n": 2}, "hint": None, "notes": ["x", "y"]}
    instruction = r'{context}|{meta.n}|{hint}|{notes}|问{prompt}|\boxed{answer} {"a": {"b": 1}} {} {{hint}}'
    assert asked(row, instruction).prompt == '{prompt}|2||x\ny|问{n}?|\\boxed{answer} {"a": {"b": 1}} {} {hint}'


def test_only_the_last_user_turn_is_wrapped():
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    messages = asked({"messages": turns}, "<{prompt}>").messages
    assert [each["content"] for each in messages] == ["system", "user", "assistant", "<user>"]


def test_a_conversation_beside_its_prompt_is_trained_on_with_the_instruction():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    source = pool(write_rows("rows.jsonl", [{"prompt": "Hi", "messages": turns}]), instruction="<{prompt}>")
    [example] = fixed_examples(source.prompts[0], source.source, "responses", turns="all")
    assert (example.question, example.response) == ("<Hi>", "Hello")


@pytest.mark.parametrize(
    ("instruction", "prompt"),
    [("{prompt}\nLetter?", "Q\n\nA: x\nB: y\nLetter?"), ("{choices}\n{prompt}", "A: x\nB: y\nQ")],
)
def test_choices_are_shown_once(instruction, prompt):
    found = asked({"question": "Q", "choices": ["x", "y"], "answer": "B"}, instruction)
    assert (found.prompt, found.answer) == (prompt, "B")


def test_mistakes_are_named():
    with pytest.raises(InputError, match=r"no column 'contxt'.*question, context"):
        asked({"question": "Q", "context": "C"}, "{contxt} {prompt}")
    with pytest.raises(InputError, match=r"data\.instruction: it needs \{prompt\} once"):
        settings("data.instruction=Answer: {question}")
    path = write_rows("rows.jsonl", [{"question": "Q", "context": "Text", "answer": "4"}])
    assert pool(path, instruction="{context} {prompt}").doubts == []
    assert "are shown to the model" in pool(path, instruction="{context} {prompt} {answer}").doubts[0]


def test_a_sources_own_instruction_replaces_the_recipes():
    write_rows("rows.jsonl", [{"question": "Q"}])
    sources = ["rows.jsonl", {"path": "rows.jsonl", "instruction": "[{prompt}]"}]
    pools = read_pools(settings(data={"sources": sources, "instruction": "<{prompt}>"}).data)
    assert [each.prompts[0].prompt for each in pools] == ["<Q>", "[Q]"]


def test_the_wording_changes_neither_what_is_held_out_nor_that_it_is_kept_from_training():
    path = write_rows("rows.jsonl", [{"question": "Why?", "context": f"Text {number}"} for number in range(20)])
    one, other = (
        hold_out(pool(path, instruction=each), 0.25, 99) for each in ("{context}: {prompt}", "{prompt} {context}!")
    )
    assert [each.prompt_id for each in one.prompts] == [each.prompt_id for each in other.prompts]
    assert Pool(other.source, None, identities([one])).dropped == {"in_evaluation": 5}


def test_a_later_stage_does_not_wrap_again(cli):
    write_rows("0.jsonl", [{"question": "Q", "context": "C"}])
    for number in (1, 2):
        done = cli(
            "blend", f"{number - 1}.jsonl", "-o", f"{number}.jsonl", "--set", "data.instruction={context}: {prompt}!"
        )
        assert (read_rows(f"{number}.jsonl")[0]["prompt"], "is ignored" in done.err) == ("C: Q!", False)
