"""A link with a long round trip, under real TCP, for kernels that have no netem.

The process gets a network of its own with one TUN device. A packet for FAR is held for half the round
trip, and comes back with its two addresses swapped, so whoever connects to FAR reaches NEAR late.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NEAR, FAR = "10.9.0.1", "10.9.0.2"
# Large packets keep the relay's own CPU time small.
MTU = 65000
CLONE_NEWNET, TUNSETIFF, IFF_TUN_WITHOUT_INFO = 0x40000000, 0x400454CA, 0x1001


def relay(device: int, delay_s: float) -> None:
    held = deque[tuple[float, bytes]]()
    while True:
        wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
        if select.select([device], [], [], wait_s)[0]:
            packet = os.read(device, MTU)
            if packet[0] >> 4 == 4:
                swapped = b"".join([packet[:12], packet[16:20], packet[12:16], packet[20:]])
                held.append((time.monotonic() + delay_s, swapped))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


@contextmanager
def opened(round_trip_s: float) -> Iterator[None]:
    """Needs root. The process stays in its new network afterwards."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace; run this as root")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"long", IFF_TUN_WITHOUT_INFO))
    steps = f"link set lo up\naddress add {NEAR}/24 dev long\nlink set long mtu {MTU} up\n"
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    process = multiprocessing.get_context("fork").Process(
        target=relay, args=[device, round_trip_s / 2]
    )
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
        os.close(device)


def allow_tcp_buffers(size_bytes: int) -> None:
    """Lets TCP's buffers grow to this size, in this network only."""
    for name in ("tcp_rmem", "tcp_wmem"):
        Path("/proc/sys/net/ipv4", name).write_text(f"4096 131072 {size_bytes}")


def plain_tcp_mb_per_s(seconds: float) -> float:
    """What one connection carries, once it has had as long again to speed up."""
    block = bytearray(1 << 20)
    with socket.create_server((NEAR, 0)) as server:
        sender = socket.create_connection((FAR, server.getsockname()[1]))

        def send() -> None:
            with sender, suppress(OSError):
                while True:
                    sender.sendall(block)

        threading.Thread(target=send, daemon=True).start()
        with server.accept()[0] as receiver:
            for _ in range(2):
                count, end = 0, time.monotonic() + seconds
                while time.monotonic() < end:
                    count += receiver.recv_into(block)
    return count / seconds / 1e6
