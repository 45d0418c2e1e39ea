"""All that the simulation assumes. None of it was measured on a GPU: it is from data sheets and rules of thumb."""

# Qwen2.5-7B in bfloat16, with float32 weights and two moments in the trainer.
PARAMETERS = 7.6e9
MODEL_BYTES = 2 * PARAMETERS
STATE_BYTES = 12 * PARAMETERS
BUCKETS = 15
"""Of 1 GiB, in which a direct sync sends it."""
CACHE_BYTES_A_TOKEN = 57_344

# An iteration is one optimizer step. Lengths are log-normal, as in benchmarks/ranks.py, and half of the answers right.
PROMPTS, ANSWERS_EACH, HELD_OUT, PROMPT_TOKENS = 256, 8, 500, 200
LOG_LENGTH, LONGEST = (6.5, 1.0), 4096
MICRO_BATCH_TOKENS = 8192

# Eight H100s, at 70% of their memory's speed and 40% of their arithmetic.
GPUS = 8
MEMORY_SPEED, FLOPS = 0.7 * 3.35e12, 0.4 * 989e12
FORWARD = 2 * PARAMETERS / FLOPS
"""Seconds for one token on one GPU."""
TRAINING = 4 * FORWARD
"""With gradient checkpointing."""

# Bytes a second, for each process that moves them.
TO_HOST = 5e9
"""Between a GPU and pageable memory, either way."""
BETWEEN_GPUS = 20e9
DISK = 2e9
SHA256 = 1.5e9
SLEEP = WAKE = 1.0
"""Seconds for vLLM to unmap or map its memory."""

# S3: seconds to the first byte, one connection's speed, and what all large transfers share.
LATENCY = {"GET": 0.03, "HEAD": 0.03, "PUT": 0.07, "POST": 0.07, "DELETE": 0.04}
CONNECTION, LINK = 80e6, 1e9


def decoding(answers, tokens_in_cache):
    """Seconds for one more token of each: the weights and the cache are read once."""
    return (MODEL_BYTES + tokens_in_cache * CACHE_BYTES_A_TOKEN) / MEMORY_SPEED + answers * FORWARD
