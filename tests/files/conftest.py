import logging

import pytest


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message, *values: said.append(message % values))
    return said
