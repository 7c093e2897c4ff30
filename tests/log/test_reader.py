import json
from random import Random

import pytest

from evalckpt.log import reader
from evalckpt.log.lines import frame
from evalckpt.log.reader import Scanner

BODIES = [json.dumps({"text": f"é{n}€", "n2": n}, ensure_ascii=False).encode() for n in range(5)]
LINES = [frame(n, body) for n, body in enumerate(BODIES)]
DATA = b"".join(LINES)
WHOLE = [line[:-1] for line in LINES]


def scan(data, block=1 << 20):
    scanner = Scanner("file", 0)
    blocks = [data[n : n + block] for n in range(0, len(data), block)]
    return [line.rstrip(b"\n") for lines in scanner.scan(blocks) for _, line in lines], scanner


@pytest.mark.parametrize("block", [1, 7, 1 << 20])
def test_a_cut_at_any_byte_keeps_every_whole_line_and_is_torn_not_damaged(block):
    for size in range(len(DATA) + 1):
        found, scanner = scan(DATA[:size], block)
        assert found == [line for line in WHOLE if line in DATA[:size]]
        assert not scanner.damaged
        assert bool(scanner.torn) == (size > 0 and not DATA[:size].rstrip(b"\n").endswith(b"}"))


def test_any_flipped_bit_costs_at_most_its_own_line_and_is_reported():
    for bit in range(len(DATA) * 8):
        data = bytearray(DATA)
        data[bit // 8] ^= 1 << bit % 8
        found, scanner = scan(bytes(data))
        assert found == [line for line in WHOLE if line in data]
        assert len(found) >= len(WHOLE) - 1
        assert scanner.damaged or scanner.torn


def test_a_deleted_line_is_reported_at_its_place():
    found, scanner = scan(DATA.replace(LINES[2], b""))
    assert len(found) == 4
    assert [(d.offset, d.reason) for d in scanner.damaged] == [
        (len(LINES[0] + LINES[1]), "record 2 is missing")
    ]


def test_a_tail_that_was_torn_is_read_once_it_is_whole():
    _, scanner = scan(DATA[:-9])
    again = [line[:-1] for lines in scanner.scan([DATA[scanner.offset :]]) for _, line in lines]
    assert again == WHOLE[-1:]
    assert scanner.torn is None


def test_a_line_beyond_the_limit_is_refused_and_the_next_is_found(monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE", 1000)
    data = LINES[0] + frame(1, b'{"a":"%b"}' % (b"x" * 10_000)) + LINES[2]
    found, scanner = scan(data, 512)
    assert found == [WHOLE[0], WHOLE[2]]
    assert "limit" in scanner.damaged[0].reason


def test_random_edits_never_give_a_line_that_was_not_written():
    random = Random(0)
    for _ in range(3000):
        data = bytearray(DATA)
        for _ in range(random.randint(1, 4)):
            start, other = random.randrange(len(DATA)), random.randrange(len(DATA))
            filler = random.choice([b"", b"\n", b"\0" * 30, random.randbytes(5), DATA[other:][:40]])
            data[start : start + random.randrange(20)] = filler
        found, _ = scan(bytes(data), random.choice([3, 64, 4096]))
        assert set(found) == {line for line in WHOLE if line in data}


@pytest.mark.parametrize("unit", [b'{"#":"', b"}", b'{"#":"00000000","n":1,}', b"\n", b"\0"])
def test_the_work_on_hostile_bytes_is_linear(monkeypatch, unit):
    from evalckpt.log import lines

    checked, crc32 = [], lines.crc32

    def counting(data, value=0):
        checked.append(len(data) + 1)
        return crc32(data, value)

    monkeypatch.setattr(lines, "crc32", counting)
    data = b'{"#":"00000000","n":0,' + unit * 20_000 + b"\n" + LINES[1]
    assert scan(data, 100)[0] == [WHOLE[1]]
    assert sum(checked) <= 4 * len(data)
