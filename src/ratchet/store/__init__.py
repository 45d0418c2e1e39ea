"""The journal, tables and checkpoints of runs, on a local folder or S3. docs/store.md describes the format."""
