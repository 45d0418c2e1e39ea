"""Looking at runs: their status, tables and models."""
