"""The `vllm` engine: servers that Ratchet starts or attaches to, and the client that keeps them full."""
