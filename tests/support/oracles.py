"""What a step's loss and gradient should be: by TRL's own trainers."""

import copy
import tempfile
from types import SimpleNamespace

import torch
from datasets import Dataset
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from ratchet.models.locate import locate_model
from tests.support import models
from tests.support.data import sample

TEMPERATURE = 0.7
EVERY_GRPO_OPTION = {"clip_low": 0.1, "clip_high": 0.28, "kl_weight": 0.2, "entropy_weight": 0.3, "importance_cap": 1.5}
EVERY_TRL_OPTION = {"epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.2, "entropy_coef": 0.3, "cap": 1.5}
MAX_NEW_TOKENS = 64
_COMMON = {"kl_weight": 0.2, "entropy_weight": 0.3, "importance_cap": 1.5}
VARIANTS = {
    "gspo": (
        {"grpo": _COMMON, "gspo": {"clip_low": 0.02, "clip_high": 0.03}},
        EVERY_TRL_OPTION
        | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02, "epsilon_high": 0.03},
    ),
    "cispo": (
        {"grpo": _COMMON, "cispo": {"max_ratio": 1.1}},
        EVERY_TRL_OPTION | {"loss_type": "cispo", "epsilon_high": 1.1},
    ),
    "dr_grpo": (
        {"grpo": EVERY_GRPO_OPTION},
        EVERY_TRL_OPTION | {"loss_type": "dr_grpo", "max_completion_length": MAX_NEW_TOKENS},
    ),
}
"""By loss, our settings and TRL's."""


def answer(number, k, length, **fields):
    """Of token ids that no two answers share, with a sampler's log-probs that lie around a random model's."""
    ids = [10 + (37 * number + 11 * k + 7 * place) % 240 for place in range(length - 1)] + [models.END]
    logprobs = [-5.5 + ((number + k + place) % 5 - 2) * 0.9 for place in range(length)]
    prompt = [models.START, *range(20 + number, 24 + 2 * number)]
    return sample(
        "", number, k=k, prompt_token_ids=prompt, token_ids=ids, logprobs=logprobs, origin="sampled", **fields
    )


# Two groups: two right answers against two wrong ones, and one against one.
ANSWERS = [
    answer(0, 0, 5, advantage=0.9, beats=[2, 3]),
    answer(0, 1, 50, advantage=0.4, beats=[2, 3]),
    answer(0, 2, 12, advantage=-0.2),
    answer(0, 3, 7, advantage=-1.1),
    answer(1, 0, 20, advantage=-0.7),
    answer(1, 1, 9, advantage=0.7, beats=[0]),
]
PAIRS = [(one, other) for one in ANSWERS for other in ANSWERS if one.draw == other.draw and other.k in one.beats]


def conversation(number, *texts):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return sample(texts[-1], number, prompt=turns[:1], transcript=turns[1:])


CONVERSATIONS = [
    conversation(0, "Hello", "Good day to you", "Count to five", "1, 2, 3, 4, 5", "Back", "5 4 3 2 1"),
    conversation(1, "Hello", "Hi"),
    conversation(2, "Name a bird", "The heron, which waits by the weir", "Another", "Wren"),
]


def three_models(folder, model):
    """The starting model, which is the reference; the weights that a stage began with; and those in its midst."""
    old = _moved(model, 1)
    named = {"start": model, "old": old, "current": _moved(old, 2)}
    return SimpleNamespace(
        **{name: locate_model(str(models.save(each, folder / name))) for name, each in named.items()}
    )


def sections(train):
    """Settings under which `first_step` is one of several, and its gradient is not clipped."""
    generate = {"temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS}
    return {"generate": generate, "train": {"epochs": 2, "max_grad_norm": None} | train}


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder.path)


def _moved(model, seed):
    """Other weights, near enough for some ratios to be clipped and some not."""
    other = copy.deepcopy(model)
    torch.manual_seed(seed)
    for parameter in other.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return other


def logprobs(model, each, temperature=1.0):
    ids = torch.tensor([each.prompt_token_ids + each.token_ids])
    logits = model(input_ids=ids).logits[0, len(each.prompt_token_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(each.token_ids)), each.token_ids]


def trl_sft(three):
    from trl import SFTConfig, SFTTrainer

    rows = [
        {
            "input_ids": each.prompt_token_ids + each.token_ids,
            "labels": [-100] * len(each.prompt_token_ids) + each.token_ids,
        }
        for each in ANSWERS
    ]
    trainer = SFTTrainer(
        _load(three.current),
        SFTConfig(**_plain()),
        train_dataset=Dataset.from_list(rows),
        processing_class=models.tokenizer(),
    )
    return _result(trainer, trainer.data_collator(rows))


def trl_conversations(three):
    """From text, so that the masks are compared too. Only TRL's copy of the template has generation marks."""
    from trl import SFTConfig, SFTTrainer

    turn = "{{ message.content.split('</think>')[-1] }}<end>"
    marked = "{% if message.role == 'assistant' %}{% generation %}TURN{% endgeneration %}{% else %}TURN{% endif %}"
    trainer = SFTTrainer(
        _load(three.current),
        SFTConfig(**_plain(), assistant_only_loss=True),
        train_dataset=Dataset.from_list([{"messages": each.messages + each.transcript} for each in CONVERSATIONS]),
        processing_class=models.tokenizer(models.TEMPLATE.replace(turn, marked.replace("TURN", turn))),
    )
    return _result(trainer, trainer.data_collator(list(trainer.train_dataset)))


def trl_dpo(three, **options):
    from trl import DPOConfig, DPOTrainer

    rows = [
        {"prompt_ids": one.prompt_token_ids, "chosen_ids": one.token_ids, "rejected_ids": other.token_ids}
        for one, other in PAIRS
    ]
    unused = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = DPOTrainer(
        _load(three.current),
        _load(three.start),
        DPOConfig(**_plain(), **options),
        train_dataset=unused,
        processing_class=models.tokenizer(),
    )
    return _result(trainer, trainer.data_collator(rows))


def trl_reward(folder, rows, **options):
    """From text, so that TRL's own tokenization is compared too."""
    from trl import RewardConfig, RewardTrainer

    trainer = RewardTrainer(
        # As in the starting model, that token's embedding gets no gradient. TRL then pads with the tokenizer's.
        AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=models.END),
        RewardConfig(**_plain(), **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    return _result(trainer, trainer.data_collator(list(trainer.train_dataset)))


def trl_grpo(three, cap=None, **options):
    from trl import GRPOConfig, GRPOTrainer

    shape = {"per_device_train_batch_size": 6, "num_generations": 2, "temperature": TEMPERATURE}
    weight = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": cap or 1.0}
    trainer = GRPOTrainer(
        _load(three.current),
        lambda completions, **_: [0.0] * len(completions),
        GRPOConfig(**_plain(), **shape, **weight, **options | {"beta": 0.0}),
        train_dataset=Dataset.from_list([{"prompt": "a"}]),
        processing_class=models.tokenizer(),
    )
    # Set here, because with them its constructor would load a reference model and start vLLM.
    trainer.beta, trainer.use_vllm = options.get("beta", 0.0), cap is not None
    trainer.current_gradient_accumulation_steps = 1

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, 0, side)

    old, reference = _load(three.old), _load(three.start)
    with torch.no_grad():
        inputs = {
            "prompt_ids": padded([each.prompt_token_ids for each in ANSWERS], "left"),
            "prompt_mask": padded([[1] * len(each.prompt_token_ids) for each in ANSWERS], "left"),
            "completion_ids": padded([each.token_ids for each in ANSWERS]),
            "completion_mask": padded([[1] * len(each.token_ids) for each in ANSWERS]),
            "advantages": torch.tensor([each.advantage for each in ANSWERS]),
            "sampling_per_token_logps": padded([each.logprobs for each in ANSWERS]),
            "old_per_token_logps": padded([logprobs(old, each, TEMPERATURE) for each in ANSWERS]),
            "ref_per_token_logps": padded([logprobs(reference, each, TEMPERATURE) for each in ANSWERS]),
            "num_items_in_batch": torch.tensor(float(sum(len(each.token_ids) for each in ANSWERS))),
        }
    return _result(trainer, inputs)


def trl_rloo(three, group):
    """The advantages that TRL gives these scored answers to one prompt, and the result of its first step on them."""
    from trl import RLOOConfig, RLOOTrainer

    shape = {"per_device_train_batch_size": len(group), "num_generations": len(group), "temperature": TEMPERATURE}
    trainer = RLOOTrainer(
        _load(three.current),
        lambda **_: [each.reward for each in group],
        RLOOConfig(**_plain(), **shape, beta=0.0),
        train_dataset=Dataset.from_list([{"prompt": "a"}]),
        processing_class=models.tokenizer(),
    )
    sampled = [each.prompt_token_ids for each in group], [each.token_ids for each in group], [""] * len(group)
    trainer._generate = lambda prompts: sampled
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([{"prompt": "a"}] * len(group))
    return inputs["advantages"].tolist(), _result(trainer, inputs)


def _plain():
    off = dict.fromkeys(["bf16", "gradient_checkpointing"], False)
    return {"output_dir": tempfile.mkdtemp(dir="."), "use_cpu": True, "report_to": "none", **off}


def _result(trainer, inputs):
    """The loss, the gradient by parameter, and TRL's metrics."""
    loss = trainer.compute_loss(trainer.model.train(), inputs)
    loss.backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return loss.item(), {name: each.grad for name, each in trainer.model.named_parameters()}, metrics


def first_step(trainer, three, store, answers=ANSWERS):
    """Our loss and gradient at the current weights, in a stage that began at the old ones."""
    trainer.reset(three.old)
    work = trainer.begin(answers, seed=0, steps_before=1)
    if work.to_measure:
        trainer.recall(0, trainer.measure(range(work.to_measure)))
    trainer.reset(three.current)
    return with_gradient(trainer.step(0), trainer, store)


def with_gradient(step, trainer, store):
    state = {}
    for file in trainer.save_state(store, "gradient"):
        state |= load(store.read_checked(file))
    # After one step from nothing, AdamW's first moment is a tenth of the gradient.
    return step, {name.partition("/")[2]: 10 * each for name, each in state.items() if name.startswith("exp_avg/")}


def assert_agree(found, expected):
    (step, gradient), (loss, wanted, _) = found, expected
    torch.testing.assert_close(step.loss, loss, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradient, wanted, atol=1e-5, rtol=0)
    assert max(each.abs().max() for each in wanted.values()) > 1e-2
