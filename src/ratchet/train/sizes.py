"""What bounds the trainer's memory. There is no torch here, so that the estimate can read them too."""

MOST_LOGITS = 2**28
"""Held at once: 0.5 GB in bfloat16. Smaller chunks would leave a GPU waiting for the layer's gradient to be added."""
SOFTMAX_ELEMENTS = {"cpu": 2**19, "cuda": 2**26, "mps": 2**24}
"""In one chunk: what a CPU's cache holds, or enough to keep a GPU busy."""
PART_BYTES = 2 * 2**30
"""Of the resume state: what a rank holds on its device and in scratch while it saves, unless one tensor is larger."""
BUCKET_BYTES = 2**30
"""Of weights on their way to vLLM, unless one module is larger. Each side holds two at most."""
