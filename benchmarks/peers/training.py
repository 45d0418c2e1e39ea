"""Optimizer steps on graded GSM8K answers: the same token ids, 8 answers a step, on both sides.

The first step is not timed. Tokens are those of each answer and its prompt, without padding. Each side runs with a
small micro-batch and with a large one. DPO's time includes the reference model's passes.
"""

from itertools import chain, groupby, islice

from benchmarks.peers.bench import MODEL, Row, Stopwatch, rate

STEPS, ANSWERS = 4, 8
MICRO_BATCHES = {"sft": [(256, 1), (1024, 8)], "dpo": [(512, 2), (1024, 8)], "grpo": [(512, 1), (1024, 4)]}
"""Ratchet's in tokens, and TRL's in answers."""


def rows(bench):
    for loss, sizes in MICRO_BATCHES.items():
        for tokens, size in sizes:
            work = f"{loss.upper()}, {tokens} tokens at a time"
            ours, theirs = bench.apart(ratchet, loss, tokens, "best"), bench.apart(trl, loss, size)
            yield _compared(work, ours, size, theirs)
            if (tokens, size) == sizes[0] and "blas" in bench.kernels:
                yield _compared(f"{work}, without oneDNN", bench.apart(ratchet, loss, tokens, "blas"), size, theirs)


def _compared(work, ours, size, theirs):
    shown = [f"{rate(each):.0f} tokens/s, {each['gigabytes']:.1f} GB" for each in (ours, theirs)]
    return Row(work, shown[0], f"TRL, {size} at a time: {shown[1]}", f"{rate(ours) / rate(theirs):.2f}×")


def steps(bench, loss):
    """Each step's answers: one to each of 8 prompts, a pair to each of 4, or a group of four to each of 2.

    Only prompts with both right and wrong answers are used, so Ratchet gains nothing by skipping the others.
    """
    from benchmarks.peers import contenders

    tokenizer, answers = contenders.tokenizer(), []
    groups = (list(group) for _, group in groupby(bench.rows("gsm8k/graded.jsonl"), lambda row: row["prompt_id"]))
    mixed = (group for group in groups if len({row["is_correct"] for row in group}) == 2)
    for number, group in enumerate(islice(mixed, STEPS * ANSWERS)):
        group.sort(key=lambda row: not row["is_correct"])
        chat, mean = [{"role": "user", "content": group[0]["prompt"]}], sum(row["is_correct"] for row in group) / 4
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for k, row in enumerate({"sft": group[:1], "dpo": [group[0], group[-1]], "grpo": group}[loss]):
            ids = [*tokenizer.encode(row["response"]), tokenizer.eos_token_id]
            answers.append(
                {"draw": number, "k": k, "prompt": prompt, "ids": ids, "advantage": row["is_correct"] - mean}
            )
    return [answers[start : start + ANSWERS] for start in range(0, STEPS * ANSWERS, ANSWERS)]


def ratchet(bench, loss, tokens, kernel):
    from benchmarks.peers import contenders
    from ratchet.models.locate import locate_model
    from ratchet.recipe import Recipe
    from ratchet.records import Sample
    from ratchet.roles.trainer import Trainer

    def sample(answer):
        ids = {"prompt_token_ids": answer["prompt"], "token_ids": answer["ids"], "origin": "sampled"}
        worth = {"advantage": answer["advantage"], "beats": [1] if loss == "dpo" and answer["k"] == 0 else []}
        return Sample(
            prompt_id="", source="", prompt="", response="", draw=answer["draw"], k=answer["k"], **ids, **worth
        )

    contenders.multiply_with(kernel)
    train = {"loss": loss, "batch_size": ANSWERS, "micro_batch_tokens": tokens}
    recipe = Recipe.model_validate({"device": "cpu", "precision": bench.precision, "train": train})
    trainer = Trainer(recipe, locate_model(MODEL), bench.folder)
    watch, work = Stopwatch(), steps(bench, loss)
    for number, answers in enumerate(work):
        with bench.timed(watch if number else None):
            if count := trainer.begin(list(map(sample, answers)), 0, number).to_measure:
                trainer.recall(0, trainer.measure(range(count)))
            trainer.step(0)
    return _figures(work, watch)


def step_timer(bench, watch):
    """A callback that times all of a TRL trainer's steps but the first."""
    from transformers import TrainerCallback

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = bench.now()

        def on_step_end(self, args, state, control, **_):
            watch.seconds += (bench.now() - self.started) * (state.global_step > 1)

    return Timer()


def trl(bench, loss, size):
    from benchmarks.peers import contenders

    watch, work = Stopwatch(), steps(bench, loss)
    settings = contenders.trl_settings(bench) | {
        "max_steps": STEPS,
        "gradient_accumulation_steps": ANSWERS // size,
        "per_device_train_batch_size": size // 2 if loss == "dpo" else size,
        "train_sampling_strategy": "sequential",
        "pad_to_multiple_of": None,
    }
    trainer = {"sft": _trl_sft, "dpo": _trl_dpo, "grpo": _trl_grpo}[loss](contenders, settings, work)
    trainer.add_callback(step_timer(bench, watch))
    trainer.train()
    return _figures(work, watch)


def _trl_sft(contenders, settings, work):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    labelled = [
        {"input_ids": each["prompt"] + each["ids"], "labels": [-100] * len(each["prompt"]) + each["ids"]}
        for each in chain.from_iterable(work)
    ]
    data = {"train_dataset": Dataset.from_list(labelled), "processing_class": contenders.tokenizer()}
    return SFTTrainer(contenders.plain_model(), SFTConfig(**settings), **data)


def _trl_dpo(contenders, settings, work):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class OnIds(DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    answers = list(chain.from_iterable(work))
    pairs = [
        {"prompt_ids": right["prompt"], "chosen_ids": right["ids"], "rejected_ids": wrong["ids"]}
        for right, wrong in zip(answers[::2], answers[1::2], strict=True)
    ]
    data = {"train_dataset": Dataset.from_list(pairs), "processing_class": contenders.tokenizer()}
    return OnIds(contenders.plain_model(), contenders.plain_model(), DPOConfig(**settings), **data)


def _trl_grpo(contenders, settings, work):
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from ratchet.models.batches import pad

    size = settings["per_device_train_batch_size"]

    class WithoutSampling(GRPOTrainer):
        def _prepare_inputs(self, _):
            answers, start = work[self.state.global_step], self._step * size % ANSWERS
            mine, cpu = answers[start : start + size], torch.device("cpu")
            names = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
            padded = *pad([each["prompt"] for each in mine], cpu, "left"), *pad([each["ids"] for each in mine], cpu)
            return dict(zip(names, padded, strict=True)) | {
                "advantages": torch.tensor([each["advantage"] for each in mine]),
                "num_items_in_batch": torch.tensor(float(sum(len(each["ids"]) for each in answers))),
            }

    unused = {"train_dataset": Dataset.from_list([{"prompt": "a"}] * 64), "processing_class": contenders.tokenizer()}
    config = GRPOConfig(**settings, num_generations=4)
    return WithoutSampling(contenders.plain_model(), lambda **_: [], config, **unused)


def _figures(work, watch):
    tokens = sum(len(each["prompt"]) + len(each["ids"]) for answers in work[1:] for each in answers)
    return {"tokens": tokens, "seconds": watch.seconds}
