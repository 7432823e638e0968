"""Answers bridge.py as runner.cpp does, but from the extension that this Python has installed.

So an emulated Python needs only NumPy, and the references run at the machine's own speed.
"""

import struct
import sys

import numpy as np

from arrayattn_backends.cpu.extension import INSTRUCTION_SETS, native

NUMBER = 0
calls, answers = sys.stdin.buffer, sys.stdout.buffer


def receive(kind="q"):
    return struct.unpack(kind, calls.read(8))[0]


def receive_bytes():
    return calls.read(receive())


def receive_list():
    return [receive() for _ in range(receive())]


def send(data):
    answers.write(struct.pack("q", len(data)) + data)


def receive_argument():
    if receive() == NUMBER:
        integer, real = receive(), receive("d")
        return integer or real or 0
    dtype, shape, strides = receive_bytes().decode(), receive_list(), receive_list()
    _, offset, is_result = receive(), receive(), receive()
    x = np.ndarray(shape, dtype, bytearray(receive_bytes()), offset, strides)
    x.flags.writeable = is_result
    return x


def serve():
    function, _callers = getattr(native, receive_bytes().decode()), receive()
    arguments = {receive_bytes().decode(): receive_argument() for _ in range(receive())}
    try:
        function(arguments)
    except ValueError as refusal:
        return send(str(refusal).encode())
    send(b"")
    for x in arguments.values():
        send(x.tobytes() if isinstance(x, np.ndarray) and x.flags.writeable else b"")


if __name__ == "__main__":
    send(" ".join(INSTRUCTION_SETS).encode())
    while answers.flush() or calls.peek(1):
        serve()
