import pytest

KEY = "sk-judge-7c2e9b51d0"


@pytest.fixture
def pauses(monkeypatch, inline):
    """The waits between tries, which are noted and not taken."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setattr("ratchet.engines.chat.endpoint.sleep", note)
    return noted
