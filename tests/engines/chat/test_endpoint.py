"""The chat endpoint's client by itself. The judge's tests cover its retries and refusals."""

import socket
import threading

from ratchet.engines.chat.endpoint import ChatEndpoint, ChatRequest
from ratchet.recipe.rewards import JudgeReward
from tests.engines.contract import wait
from tests.support.endpoint import endpoint


def say(text):
    return ChatRequest([{"role": "user", "content": text}], 0)


def test_replies_come_as_they_finish_and_a_cancelled_request_that_waits_is_never_sent():
    release = threading.Event()

    def answer(call):
        assert "slow" not in call.text or release.wait(30)
        return call.text.upper()

    with endpoint(answer) as (settings, calls):
        chat = ChatEndpoint(JudgeReward(**settings, concurrency=2), "teacher")
        chat.check()
        slow, quick, _, unwanted = (chat.submit(say(text)) for text in ("slow", "quick", "slow too", "unwanted"))
        assert wait(chat, quick).text == "QUICK" and not slow.done()
        unwanted.cancel()
        later = chat.submit(say("later"))
        release.set()
        assert (wait(chat, later).text, wait(chat, slow).text) == ("LATER", "SLOW")
    assert "unwanted" not in {call.text for call in calls}


def test_cancelling_a_request_in_flight_hangs_up():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        chat = ChatEndpoint(JudgeReward(kind="judge", model="m", url=url), "teacher")
        future = chat.submit(say("Hello"))
        chat.run_until(lambda: True)
        listener.settimeout(30)
        with listener.accept()[0] as connection:
            connection.settimeout(30)
            assert connection.recv(4) == b"POST"
            future.cancel()
            while connection.recv(4096):  # which times out unless the client hangs up
                pass
