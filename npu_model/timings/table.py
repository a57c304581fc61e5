"""Reads a table of timings."""

import csv
import json
import os

from npu_model.timings.measurement import Measurement


def read_table(path: str | os.PathLike[str]) -> list[Measurement]:
    """The rows of a table of timings, in order."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [
            Measurement(
                **{
                    key: row.get(key) or ""
                    for key in ("id", "source", "chip", "op", "kernel", "dtype", "out_dtype")
                },
                **{
                    key: json.loads(row.get(key) or "{}") for key in ("shape", "params", "pipes_us")
                },
                cores=int(row["cores"]) if row.get("cores") else None,
                time_us=float(row["time_us"]) if row.get("time_us") else None,
            )
            for row in csv.DictReader(file)
        ]
