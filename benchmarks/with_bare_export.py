"""The floor for exports: check and parse the write floor's lines, and write the same rows."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec
import pandas
import pyarrow
import pyarrow.parquet
from workload import Workload

work = Workload()
case = work.case
NAMES = "key repeat status id question target solution output correct error seconds".split()


def rows() -> Iterator[list[Any]]:
    decode = msgspec.json.Decoder().decode
    with open(case.folder, "rb") as file:
        for line in file:
            body = line[9:-1]
            if crc32(body) != int(line[:8], 16):
                raise ValueError("A line is damaged.")
            record = decode(body)
            given, scores = record["input"].values(), [record["correct"], None, 0.000012]
            yield [record["key"], 0, "done", *given, record["output"], *scores]


def to_csv() -> None:
    with open(f"{case.folder}.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(NAMES)
        writer.writerows(rows())


def to_jsonl() -> None:
    encode = msgspec.json.Encoder().encode
    with open(f"{case.folder}.jsonl", "wb") as file:
        for row in rows():
            file.write(encode(dict(zip(NAMES, row, strict=True))) + b"\n")


def to_parquet() -> None:
    remaining, writer = rows(), None
    while some := list(islice(remaining, 4096)):
        table = pyarrow.table(list(zip(*some, strict=True)), NAMES)
        writer = writer or pyarrow.parquet.ParquetWriter(f"{case.folder}.parquet", table.schema)
        writer.write_table(table)
    writer.close()


def to_pandas() -> int:
    return len(pandas.DataFrame(list(rows()), columns=NAMES))


work.measure(globals()[f"to_{case.option}"])
