"""`geminga top` on a terminal."""

import os
import select
import signal
import termios
import time

import pyte
import pytest


@pytest.mark.parametrize("how", ["q", "\x03", signal.SIGTERM])
def test_it_stays_live_and_leaves_the_terminal_as_it_was(broker, how):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (20, 100))
    screen, before = pyte.Screen(100, 20), termios.tcgetattr(theirs)
    stream, top = (
        pyte.ByteStream(screen),
        broker.spawn("top", stdin=theirs, stdout=theirs, start_new_session=True),
    )

    def see(*words):
        deadline = time.monotonic() + 30
        while not all(word in "\n".join(screen.display) for word in words):
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], (
                screen.display
            )
            stream.feed(os.read(ours, 1 << 16))

    see("LOAD", "0 topics")
    broker.run("produce", "fresh", lines=[b"x"])
    see("public/default/fresh", "by busiest")
    os.write(ours, b"s")
    see("by in")
    if isinstance(how, str):
        os.write(ours, how.encode())
    else:
        top.send_signal(how)
    assert (top.wait(30), termios.tcgetattr(theirs)) == (0, before)
    os.close(ours)
    os.close(theirs)
