"""Polls a server at a fixed rate. A delay counts from when a request was due, so a stall cannot hide itself."""

import asyncio
import random
import re
import time

import numpy as np

RATE, SECONDS, CONNECTIONS = 200, 30, 50


def poll(port, token, running, stored):
    """Of twenty requests, twelve are for the running job, seven for stored ones, and one lists the newest fifty."""
    dice = random.Random(0)
    kinds = dice.choices(["running", "stored", "list"], [12, 7, 1], k=RATE * SECONDS)
    paths = [{"running": f"/{running}", "stored": f"/{dice.choice(stored)}", "list": ""}[kind] for kind in kinds]
    started = time.monotonic()
    delays = asyncio.run(_poll(port, token, paths))
    percentiles = {f"p{share} ms": round(1000 * float(np.percentile(delays, share)), 1) for share in (50, 99)}
    return {"requests a second": round(len(delays) / (time.monotonic() - started)), **percentiles}


async def _poll(port, token, paths):
    started, delays = time.monotonic(), []

    async def client(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for at in range(number, len(paths), CONNECTIONS):
            await asyncio.sleep((due := started + at / RATE) - time.monotonic())
            writer.write(
                f"GET /v1/jobs{paths[at]} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            delays.append(time.monotonic() - due)
        writer.close()

    await asyncio.gather(*map(client, range(CONNECTIONS)))
    return delays
