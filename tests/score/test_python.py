"""How a user's function is called, and what becomes of its result."""

import pickle
import re
from pathlib import Path
from runpy import run_path

import pytest

from ratchet import InputError
from ratchet.recipe.changes import changed_settings
from tests.support.data import sample, settings
from tests.support.rewards import python, scored

pytestmark = pytest.mark.usefixtures("inline")

TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
SPY = "import pickle\ndef reward({}, **others):\n    with open('seen', 'wb') as file: pickle.dump({}, file)"


def seen_by(parameters, expression, answer):
    scored([answer], python(SPY.format(parameters, expression)))
    return pickle.loads(Path("seen").read_bytes())


def test_args_are_passed_as_they_were_written_and_stay_so_when_stored():
    given = 'score.rewards=[{kind: python, function: "r.py:f", args: {a: 1e-3, b: "42", c: [true, 007, 7, off]}}]'
    recipe = settings(given, "score.rewards.0.args.d=-2")
    args = {"a": 0.001, "b": "42", "c": [True, "007", 7, "off"], "d": -2}
    assert recipe.score.rewards[0].args == settings(**recipe.model_dump(mode="json")).score.rewards[0].args == args
    reward = python(
        "def reward(response, marks):\n    marks.append(response)\n    return len(marks)", args={"marks": [0]}
    )
    assert [each.reward for each in scored([sample(), sample()], reward)] == [2, 2]


def test_args_and_on_timeout_shape_results_and_concurrency_does_not():
    released = {"score": {"rewards": [python("")]}}
    before = settings(**released)
    changes = [f"score.rewards.0.{each}" for each in ("args.x=1", "on_timeout=0", "concurrency=8")]
    assert list(changed_settings(before, settings(*changes, **released))) == [
        "score.rewards.0.args",
        "score.rewards.0.on_timeout",
    ]


@pytest.mark.parametrize(
    ("parameters", "args", "message"),
    [
        ("response, limit", {}, "asks for 'limit'.*reward's args"),
        ("response, limit=1", {"limt": 2}, "does not take 'limt'.*Did you mean 'limit'"),
        ("response", {"response": "x"}, "cannot set 'response'"),
        ("completions, environments, **kwargs", {}, "asks for 'environments'.*get_reward"),
        ("response, /", {}, "only by position"),
        ("solution_str, truth", {}, "asks for 'truth'.*ground_truth"),
    ],
)
def test_parameters_and_args_that_do_not_fit_are_refused(parameters, args, message):
    with pytest.raises(InputError, match=message):
        scored([sample()], python(f"def reward({parameters}): ...", args=args))


def test_a_dicts_other_numbers_are_recorded_and_not_summed():
    responses = [
        "{'score': 2, 'format': True, 'pred': '7', 'odd': float('nan'), 'steps': [1, 2]}",
        "{'score': None, 'format': 0}",
        "{'reward': 1}",
        "{'score': 'high'}",
    ]
    reward = python("def reward(response): return eval(response)", name="r", weight=0.5)
    assert [(each.reward, each.rewards, each.unscored) for each in scored(list(map(sample, responses)), reward)] == [
        (1, {"r": 2, "r/format": 1}, None),
        (None, {"r": None, "r/format": 0}, "declined"),
        (None, {"r": None}, "not_a_number: the function returned a dict without 'score' (['reward'])"),
        (None, {"r": None}, "not_a_number: the function returned 'high'"),
    ]


def test_a_released_function_is_called_as_it_was():
    assert list(seen_by("response, completions=None", "others", sample())) == [
        *("prompt", "messages", "answer", "row", "finished")
    ]


@pytest.mark.parametrize(("prompt", "completion"), [("2 + 2?", "4"), (TURNS, [{"role": "assistant", "content": "4"}])])
def test_a_trl_function_gets_lists_with_the_rows_columns(prompt, completion):
    row = {"prompt": prompt, "completion": "old", "answer": 4, "tests": ["a"]}
    answer = sample("4", prompt=prompt, answer="4", row=row, token_ids=[5, 6], iteration=3, weights_from=2)
    lists = "(completions, trainer_state.global_step, {k: v for k, v in others.items() if not callable(v)})"
    assert seen_by("completions, trainer_state", lists, answer) == (
        [completion],
        2,
        {"prompts": [prompt], "completion_ids": [[5, 6]], "answer": [4], "tests": [["a"]]},
    )


def test_held_out_answers_of_every_checkpoint_are_scored_at_one_step():
    reward = python("def reward(completions, trainer_state): return [trainer_state.global_step]")
    assert [each.reward for each in scored([sample(iteration=at, weights_from=at) for at in (0, 5)], reward)] == [0, 0]


def test_a_trl_function_may_be_an_async_object_that_logs():
    source = (
        "import numpy\n"
        "class Length:\n"
        "    async def __call__(self, completion_ids, log_metric, log_extra, **kwargs):\n"
        "        log_metric('tokens', 2)\n"
        "        log_extra('parsed', ['four'])\n"
        "        return numpy.array([len(ids) / 4 for ids in completion_ids])\n"
        "reward = Length()"
    )
    [result] = scored([sample(token_ids=[5, 6])], python(source))
    assert (result.rewards, result.reasoning) == ({"python": 0.5, "python/tokens": 2}, {"python": ["parsed: four"]})


def test_none_from_a_trl_function_leaves_it_out_of_the_sum():
    reward = python("def reward(completions, task): return [2 if each == 'sums' else None for each in task]")
    digits = {"kind": "regex", "pattern": r"\d", "sources": ["s"]}
    samples = [sample(row={"task": task}, source=source) for task, source in [("sums", "s"), ("x", "s"), ("x", "t")]]
    assert [(each.reward, each.unscored) for each in scored(samples, reward, digits)] == [
        (3, None),
        (1, None),
        (None, "declined"),
    ]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def reward(completions): return 1.0", "not_a_number: .* not a list"),
        ("def reward(completions): return [1, 0]", "not_a_number: .* not a list"),
        ("def reward(completions, solution): ...", r"no_column: .*'solution'.* s:0 \(answer\)"),
        ("def reward(completions): completions[0][0]['content']", "error: TypeError.* prompts as messages"),
        ("def reward(completion_ids): len(completion_ids[0])", "error: TypeError.* no token ids"),
    ],
)
def test_a_trl_function_that_does_not_fit_the_rows_is_told_why(source, reason):
    assert re.match(reason, scored([sample(row={"answer": 4})], python(source))[0].unscored)


@pytest.mark.slow
def test_trls_own_rewards_give_the_scores_that_they_give_on_a_batch():
    texts = ["<think>a</think> 4", "4"]
    ids = [[1, 2, 1, 2, 1], [1, 2, 3]]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    samples = [sample(text, prompt=TURNS, token_ids=each) for text, each in zip(texts, ids, strict=True)]
    for name in ("think_format_reward", "get_repetition_penalty_reward(2)", "get_soft_overlong_punishment(5, 3)"):
        results = scored(samples, python(f"import trl.rewards\nreward = trl.rewards.{name}"))
        expected = run_path("reward.py")["reward"](completions=completions, completion_ids=ids)
        assert [each.reward for each in results] == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"data_source": "nq", "reward_model": {"ground_truth": {"target": ["4"]}}, "extra_info": {"index": 3}},
            {"data_source": "nq", "ground_truth": {"target": ["4"]}, "extra_info": {"index": 3}},
        ),
        ({"reward_model": {"ground_truth": 0}}, {"data_source": "s", "ground_truth": 0, "extra_info": {}}),
        ({"answer": 4}, {"data_source": "s", "ground_truth": "4", "extra_info": {}}),
    ],
)
def test_a_verl_function_gets_verls_columns_or_else_ratchets(row, expected):
    answer = sample("It is 4.", row=row, answer="4")
    assert seen_by("solution_str=None", "others | {'': solution_str}", answer) == expected | {"": "It is 4."}
    assert seen_by("solution_strs", "others", answer) == {f"{name}s": [each] for name, each in expected.items()}
