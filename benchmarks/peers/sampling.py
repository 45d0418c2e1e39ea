"""The transformers engine: 8 answers of up to 128 tokens to each of 8 GSM8K prompts. Only answers' tokens count."""

from statistics import median

from benchmarks.peers.bench import Row, rate

PROMPTS, N, NEW_TOKENS = 8, 8, 128
AS_WE_SAMPLE = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": NEW_TOKENS}


def rows(bench):
    ours = bench.apart(ratchet)
    peers = {"`generate` with `num_return_sequences`": generate, "transformers' continuous batching": continuous}
    for name, peer in peers.items():
        yield compared("Embedded sampling", ours, name, bench.apart(peer))
    if "blas" in bench.kernels:
        yield compared("The same without oneDNN", bench.apart(ratchet, "blas"), "`generate`", bench.apart(generate))
    if bench.precision == "float32":
        limit = rate(bench.apart(products))
        shown = f"{rate(ours):.0f} tokens/s", f"its matrix products alone: {limit:.0f}"
        yield Row("Embedded sampling", *shown, f"{rate(ours) / limit:.0%}")


def compared(work, ours, name, theirs):
    return Row(work, f"{rate(ours):.0f} tokens/s", f"{name}: {rate(theirs):.0f}", f"{rate(ours) / rate(theirs):.2f}×")


def chats(bench):
    return [[{"role": "user", "content": row["question"]}] for row in bench.rows("gsm8k/test.jsonl", PROMPTS)]


def ratchet(bench, kernel="best"):
    from benchmarks.peers import contenders

    contenders.multiply_with(kernel)
    sample = contenders.embedded_sampler(contenders.plain_model(bench.precision), n=N, max_new_tokens=NEW_TOKENS)
    with bench.timed() as watch:
        samples = sample(chats(bench))
    return {"tokens": sum(len(each.token_ids) for each in samples), "seconds": watch.seconds}


def generate(bench):
    import torch

    from benchmarks.peers import contenders

    model, tokenizer = contenders.plain_model(bench.precision), contenders.tokenizer()
    inputs = tokenizer.apply_chat_template(chats(bench), add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    with bench.timed() as watch:
        output = model.generate(**inputs, num_return_sequences=N, **AS_WE_SAMPLE)
    answers, end = output[:, inputs["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
    return {"tokens": sum(ids.index(end) + 1 if end in ids else len(ids) for ids in answers), "seconds": watch.seconds}


def continuous(bench):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    from benchmarks.peers import contenders

    model, tokenizer = contenders.plain_model(bench.precision), contenders.tokenizer()
    prompts = tokenizer.apply_chat_template(chats(bench), add_generation_prompt=True)["input_ids"]
    sampling = GenerationConfig(num_return_sequences=N, eos_token_id=tokenizer.eos_token_id, **AS_WE_SAMPLE)
    # Small pages let the answers share most of their prompt.
    batching = ContinuousBatchingConfig(page_size=16, num_blocks=2048, max_batch_tokens=512, seed=0)
    with bench.timed() as watch:
        answers = model.generate_batch(prompts, sampling, batching, warmup=False).values()
    assert len(answers) == PROMPTS * N and not any(each.error for each in answers)
    return {"tokens": sum(len(each.generated_tokens) for each in answers), "seconds": watch.seconds}


def products(bench):
    """Each of the model's matrices times 1,024 rows, with no prompt, attention or sampling."""
    import torch

    from benchmarks.peers import contenders
    from ratchet.models.products import times

    matrices = [each.weight.detach() for each in contenders.plain_model().modules() if type(each) is torch.nn.Linear]
    inputs = {each.shape[1]: torch.randn(1024, each.shape[1]) for each in matrices}
    seconds = []
    for _ in range(5):
        with bench.timed() as watch:
            for matrix in matrices:
                times(inputs[matrix.shape[1]], matrix)
        seconds.append(watch.seconds)
    return {"tokens": 1024, "seconds": median(seconds)}
