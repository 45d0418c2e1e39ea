"""SFT on conversations, with loss on every assistant turn. Each is two to four graded GSM8K problems in a row.

Both sides start from the same text, and Ratchet's time includes making the masks. The first step is not timed.
"""

from itertools import cycle, islice

from benchmarks.peers.bench import MODEL, Row, Stopwatch

STEPS, CONVERSATIONS = 3, 4


def rows(bench):
    for kernel in bench.kernels:
        ours, theirs = bench.apart(ratchet, kernel), bench.apart(trl)
        work = "SFT on conversations" + ", without oneDNN" * (kernel == "blas")
        shown = [
            f"{theirs['tokens'] / each['seconds']:.0f} tokens/s, {each['gigabytes']:.1f} GB" for each in (ours, theirs)
        ]
        yield Row(work, shown[0], f"TRL, 1 at a time: {shown[1]}", f"{theirs['seconds'] / ours['seconds']:.2f}×")


def conversations(bench):
    right = {row["prompt"]: row["response"] for row in bench.rows("gsm8k/graded.jsonl", 1000) if row["is_correct"]}
    problems = iter(right.items())
    return [
        [
            {"role": role, "content": text}
            for problem in islice(problems, turns)
            for role, text in zip(("user", "assistant"), problem, strict=True)
        ]
        for turns in islice(cycle((2, 3, 4)), STEPS * CONVERSATIONS)
    ]


def ratchet(bench, kernel):
    from benchmarks.peers import contenders
    from ratchet.models.locate import locate_model
    from ratchet.recipe import Recipe
    from ratchet.records import Sample, batched
    from ratchet.roles.trainer import Trainer

    contenders.multiply_with(kernel)
    train = {"batch_size": CONVERSATIONS, "micro_batch_tokens": 512}
    recipe = Recipe.model_validate({"device": "cpu", "precision": bench.precision, "train": train})
    trainer, watch = Trainer(recipe, locate_model(MODEL), bench.folder), Stopwatch()
    samples = [
        Sample(prompt_id="", source="", draw=number, prompt=turns[:1], transcript=turns[1:], response="")
        for number, turns in enumerate(conversations(bench))
    ]
    for number, batch in enumerate(batched(samples, CONVERSATIONS)):
        with bench.timed(watch if number else None):
            trainer.begin(batch, 0, number)
            trainer.step(0)
    return {"seconds": watch.seconds}


def trl(bench):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from benchmarks.peers import contenders
    from benchmarks.peers.training import step_timer

    settings = SFTConfig(
        **contenders.trl_settings(bench),
        assistant_only_loss=True,
        max_length=None,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=CONVERSATIONS,
        train_sampling_strategy="sequential",
    )
    data, watch = Dataset.from_list([{"messages": turns} for turns in conversations(bench)]), Stopwatch()
    trainer = SFTTrainer(
        contenders.plain_model(), settings, train_dataset=data, processing_class=contenders.tokenizer()
    )
    trainer.add_callback(step_timer(bench, watch))
    trainer.train()
    return {"seconds": watch.seconds, "tokens": sum(map(len, trainer.train_dataset["input_ids"][CONVERSATIONS:]))}
