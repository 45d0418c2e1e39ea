"""Stands for the `vllm` program: has the simulated machine serve on the socket that Ratchet names."""

import json
import os
import signal
import socket
import sys


def tell(route, **body):
    """Returns once the machine has done it, on this process's GPUs unless others are named."""
    gpus = [int(each) for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    content = json.dumps({"gpus": gpus} | body)
    with socket.socket(socket.AF_UNIX) as machine:
        machine.connect(os.environ["SIMULATED_MACHINE"])
        machine.sendall(f"POST {route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        reply = machine.recv(4096)
    assert b" 200 " in reply, reply


if __name__ == "__main__":
    tell(
        "/serve",
        model=sys.argv[2],
        socket=next(each.removeprefix("--uds=") for each in sys.argv if each.startswith("--uds=")),
    )
    signal.pause()
