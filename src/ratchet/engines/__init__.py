"""What samples tokens: transformers in the worker, or vLLM servers."""
