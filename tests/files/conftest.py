import logging

import pytest


@pytest.fixture
def warnings(monkeypatch):
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("ratchet.files"), "handlers", [handler])
    return said
