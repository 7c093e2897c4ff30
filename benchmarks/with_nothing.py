"""The floors: bare loops over a file, and the same calls with no checkpoint at all."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import msgspec
from workload import Workload, is_correct

work = Workload()
case = work.case


def append() -> None:
    """Encode, checksum and append. It does not score and does not sync."""
    encode = msgspec.json.Encoder().encode
    file = os.open(case.folder, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for example in work.examples:
        output = work.answer(example) if case.output_bytes else example["solution"]
        body = encode({"key": example["id"], "input": example, "output": output, "correct": True})
        os.write(file, b"%08x %b\n" % (crc32(body), body))
    os.close(file)


def read() -> None:
    """Read, check and parse the lines of `append`, and keep none."""
    decode = msgspec.json.Decoder().decode
    with open(case.folder, "rb") as file:
        for line in file:
            body = line[9:-1]
            if crc32(body) != int(line[:8], 16):
                raise ValueError("A line is damaged.")
            decode(body)


def threads() -> int:
    with ThreadPoolExecutor(case.workers) as pool:
        return sum(pool.map(lambda e: is_correct(e, work.task(e)), work.examples))


def coroutines() -> int:
    waiting = iter(work.examples)

    async def worker() -> int:
        correct = 0
        for example in waiting:
            await asyncio.sleep(case.task_seconds)
            correct += is_correct(example, work.answer(example))
        return correct

    async def everyone() -> int:
        return sum(await asyncio.gather(*(worker() for _ in range(case.workers))))

    return asyncio.run(everyone())


work.measure(globals()[case.do])
