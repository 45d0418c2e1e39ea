"""What uvicorn runs as a Prefect server of our own."""

from typing import Any

from ratchet.imports import import_quickly


def create_app() -> Any:
    return import_quickly("prefect.server.api.server").create_app()
