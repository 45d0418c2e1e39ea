from pathlib import Path

import pytest

from ratchet.roles import trainer_setup
from tests.support import models
from tests.support.data import read_rows, write_rows


@pytest.fixture
def generate(shell, policy):
    start = f"openrlhf --eval_task generate --pretrain {policy} --dataset prompts.jsonl --output_path out"
    return lambda more="", code=0: shell(f"{start} {more}", code)


@pytest.fixture
def rm(shell, reward_model):
    start = f"openrlhf --eval_task rm --pretrain {reward_model[0]} --dataset answers.jsonl --output_path out"
    return lambda more="", code=0: shell(f"{start} {more}", code)


def test_generate_writes_the_worked_file_over_an_old_one_and_shows_its_defaults(generate):
    Path("out").write_text("old")
    said = generate("--best_of_n 2").err
    assert Path("out").read_text() == Path("generate.jsonl").read_text()
    assert "temperature 1.0, top_p 0.9, repetition_penalty 1.2, max_prompt_tokens 1024, max_new_tokens 1024" in said
    assert "max_total_tokens 2048, seed 1234" in said


def test_generate_vllm_writes_the_worked_file_even_without_vllm(generate):
    said = generate("--eval_task generate_vllm --input_key question --apply_chat_template --tp_size 4").err
    assert Path("out").read_text() == Path("generate_vllm.jsonl").read_text()
    assert "There is no vLLM" in said and "no effect here: --tp_size." in said


@pytest.mark.parametrize(
    ("flags", "rendered"),
    [
        ("--enable_ca", "Human: Hi\nAssistant: <rm_score>: 5.00 "),
        ("--enable_csft --ca_prompt ' good' --apply_chat_template", "<s><turn>u:Hi<end><turn>a:good "),
        ("--csft_prompt unused --input_template '{} '", "Hi "),
    ],
)
def test_the_request_for_a_high_reward_follows_the_rendered_prompt(generate, flags, rendered):
    generate(flags)
    assert read_rows("out")[0] == {"input": rendered, "output": "ok"}


@pytest.mark.parametrize(("task", "lengths"), [("generate", [6, 4]), ("generate_vllm", [7, 7])])
def test_a_long_prompt_is_truncated_and_only_generate_obeys_max_len(generate, task, lengths):
    write_rows("prompts.jsonl", [{"input": "zzz"}, {"input": "zzzzz and then:"}])
    said = generate(f"--eval_task {task} --input_template '' --prompt_max_len 6 --max_len 10 --max_new_tokens 7").err
    assert [row["output"] for row in read_rows("out")] == ["z" * length for length in lengths]
    assert "1 of 2 prompts were too long" in said


def test_generate_has_no_use_for_a_reference_and_so_takes_any(generate):
    write_rows("prompts.jsonl", [{"question": "Hi", "answer": {"spans": [1, 2]}}])
    generate()
    assert read_rows("out") == read_rows("generate.jsonl")[:1]


def test_a_sources_where_reaches_the_rows(generate):
    write_rows("prompts.jsonl", [{"input": "Ho", "level": 2}, {"input": "Hi", "level": 1}])
    generate("--set data.sources.0.where.level=1")
    assert read_rows("out") == read_rows("generate.jsonl")[:1]


def test_rm_reads_the_text_as_it_is_at_an_end_token(rm, reward_model):
    rm("--input_template 'Again: {}' --apply_chat_template")
    rewards = [reward_model[1](f"<s>{row['input']}{row['output']} <end>") for row in read_rows("answers.jsonl")]
    assert read_rows("out") == [
        row | {"reward": pytest.approx(reward, abs=1e-5)}
        for row, reward in zip(read_rows("answers.jsonl"), rewards, strict=True)
    ]


def test_rm_cuts_a_text_to_max_len_and_takes_an_empty_answer(rm, reward_model):
    write_rows("answers.jsonl", [{"q": "Q:", "a": "0123456789"}, {"q": "Q:", "a": ""}])
    assert "1 of 2 texts were too long" in rm("--input_key q --output_key a --max_len 6").err
    expected = [reward_model[1](text) for text in ("<s>Q:01<end>", "<s>Q: <end>")]
    assert [row["reward"] for row in read_rows("out")] == pytest.approx(expected, abs=1e-5)


def test_rm_renders_the_conversations_of_a_preference_set(rm):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    write_rows("answers.jsonl", [{"chosen": turns}])
    assert "Add --apply_chat_template" in rm("--input_key chosen", code=2).err
    rm("--input_key chosen --apply_chat_template")
    assert [(row["input"], row["output"]) for row in read_rows("out")] == [("<s><turn>u:Q<end><turn>a:", "A")]


@pytest.mark.parametrize(
    ("flags", "worked", "summary"),
    [
        ("rs --normalize_reward", "rs", "3 rows written to out; dropped 4 not_top_k."),
        ("iter_dpo", "iter_dpo", "1 row written to out; dropped 3 tied, 2 not_paired."),
        ("csft", "csft", "7 rows written to out."),
        ("ca --normalize_reward --reward_template '[{reward}] {input}'", "ca_normalized", "7 rows written to out."),
    ],
)
def test_each_post_processor_writes_its_worked_file(rm, flags, worked, summary):
    Path("r.py").write_text("def first(response): return float(response.split()[0])")
    printed = rm(f"--set 'score.rewards=[{{kind: python, function: r.py:first}}]' --post_processor {flags}").out
    assert read_rows("out") == [pytest.approx(row, abs=1e-6) for row in read_rows(f"{worked}.jsonl")]
    assert printed == f"{summary} Reward mean: 2, std: 2.44949.\n"


@pytest.mark.parametrize("processor", ["rs", "iter_dpo"])
def test_generate_rm_and_train_chain_with_the_template_applied_once(
    shell, tiny_model, reward_model, monkeypatch, processor
):
    trained, to_examples = [], trainer_setup.to_examples

    def watched(*arguments):
        examples, dropped = to_examples(*arguments)
        trained.extend(models.tokenizer().decode(each.prompt_token_ids + each.token_ids) for each in examples)
        return examples, dropped

    monkeypatch.setattr(trainer_setup, "to_examples", watched)
    write_rows("picks.jsonl", [{"prompt": "Pick 100"}])
    sampling = "--apply_chat_template --best_of_n 16 --repetition_penalty 1 --max_new_tokens 4"
    shell(
        f"openrlhf --eval_task generate --pretrain {tiny_model} --dataset picks.jsonl {sampling} --output_path a.json"
    )
    scoring = f"--pretrain {reward_model[0]} --post_processor {processor}"
    shell(f"openrlhf --eval_task rm {scoring} --dataset a.json --output_path b.jsonl")
    assert "already under its template" in shell(f"train b.jsonl --model {tiny_model} -o tuned").err

    prompt = "<s><turn>u:Pick 100<end><turn>a:"
    answers = {row["output"] for row in read_rows("a.json")}
    worst, *_, best = sorted(answers, key=lambda answer: reward_model[1](f"{prompt}{answer} <end>"))
    assert trained == [f"{prompt}{answer}<end>" for answer in [best, worst][: 1 + (processor == "iter_dpo")]]
    assert Path("tuned/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("row", "flags", "is_rendered"),
    [
        ({"input": "Human: Hi\nAssistant: ", "output": "A"}, "", True),
        ({"input": "Hi", "output": "A"}, "", False),
        ({"input": "Hi", "output": "A", "reward": 1}, "--set data.format=chat", False),
    ],
)
def test_train_still_gives_other_prompts_their_template(shell, policy, row, flags, is_rendered):
    write_rows("in.jsonl", [row])
    assert ("already under" in shell(f"train in.jsonl --model {policy} -o tuned {flags}").err) == is_rendered


def test_train_points_out_a_column_that_its_prompts_lack(shell, policy):
    write_rows("in.jsonl", [{"question": "Who?", "context": "Text", "response": "She"}])
    assert "without context" in shell(f"train in.jsonl --model {policy} -o tuned").err
