"""What uvicorn runs as a Prefect server of our own."""

from typing import Any

from ratchet.imports import import_quickly


def create_app() -> Any:
    return import_quickly("prefect.server.api.server").create_app()


def create_api_alone() -> Any:
    """Without the services that keep history and schedules, which compute even while nothing happens."""
    return import_quickly("prefect.server.api.server").create_app(webserver_only=True)
