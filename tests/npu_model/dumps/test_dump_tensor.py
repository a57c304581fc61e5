"""DumpTensor text as logs really hold it."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npu_model import dumps
from tests.npu_model.dumps.samples import head, printed, refused_in_little_memory, same

# Multiples of 1/64 have six decimals, so the text holds them exactly.
TILE = (np.random.default_rng(0).integers(-999, 999, (2, 3, 20)) / 64).astype(np.float16)
TILE[0, 1, :4] = np.nan, np.inf, -np.inf, -0.0
ROW = np.arange(40, dtype=np.float32) / 4
CLEAN = head(0) + "CANN Version: 9.0, TimeStamp: 20260101\n" + printed(TILE) + printed(ROW, desc=12)
LOG = "[INFO] RUNTIME(12,main):2026-01-01-10:00:00.123 [api.cc:77] sync stream 3, [1, 2]\n"


def wrapped(text, width):
    return re.sub(f"(.{{{width}}})(?=.)", r"\1\n", text)


def prefixed(text, prefix):
    return "".join(prefix.format(n * 7) + line for n, line in enumerate(text.splitlines(True)))


VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN[CLEAN.index("DumpTensor") :],
    "two files with a bom, joined": "\ufeff" + CLEAN.replace("DumpTensor", "\ufeffDumpTensor"),
    "utf-16": CLEAN.encode("utf-16"),
    "gbk log lines": ("算子开始\n" + CLEAN).encode("gbk"),
    "log lines everywhere": CLEAN.replace("\n", "\n" + LOG),
    "short log lines": CLEAN.replace("\n", "\ndone\n-----\n...\nin\nloop 3\n[OK]\n12:00:01\n"),
    "lists of the program's own": re.sub(
        r"(dump_size=\d+\n|\]\n)", rf"\1[0]\n[]\n{list(range(40))}\n{[0.5] * 40}\n", CLEAN
    ),
    "mentions": '+ grep "DumpTensor: desc=" log\n' + CLEAN + "printf DumpTensor: desc=%u\n[1]\n",
    "utf-16 appended to utf-8": printed(TILE).encode() + printed(ROW, desc=12).encode("utf-16"),
    "dates": CLEAN.replace("\n", "\n2026-01-01\n[ 12.5] 3 4\n"),
    "blank lines": CLEAN.replace("\n", "  \n\n"),
    "no last newline": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", ", ").replace("\n", "\n    "),
    "one value a line": re.sub(r"(\.\d{6},)", r"\1\n", CLEAN),
    "values after the header": re.sub(r"(dump_size=\d+)\n", r"\1 ", CLEAN),
    "trailing commas": CLEAN.replace("]", ",]"),
    "timestamps": prefixed(CLEAN, "[2026-01-01 10:00:{:02}] [rank0] "),
    "prefix on headers": CLEAN.replace("DumpTensor", "[AIV Block 0] DumpTensor"),
    "colours": "".join(f"\x1b[32m{line}\x1b[0m\n" for line in CLEAN.splitlines()),
    "old header": re.sub(r", dump_size=\d+", "", CLEAN).replace("=float16", "=DT_FLOAT16"),
} | {
    f"wrapped at {width}": wrapped(CLEAN, width)
    for width in (*range(20, 40, 3), 25, 37, *range(70, 82), 120)
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="kernel.log"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_logs_read_like_clean_ones(write, text):
    arrays = dumps.load_all(write(text))
    assert list(arrays) == ["desc_7", "desc_12"]
    same(arrays["desc_7"], TILE)
    same(arrays["desc_12"], ROW)


def test_text_is_recognised_under_any_suffix(write):
    same(dumps.load(write(printed(ROW).encode("utf-16"), "stdout")), ROW)


def test_calls_are_ordered_by_core_and_then_by_pass(write):
    calls = [(10, 4), (2, 2), (0, 0), (10, 5), (2, 3), (0, 1)]
    path = write("".join(head(core) + printed(ROW + n) for core, n in calls))
    expected = ROW + np.arange(6, dtype=np.float32)[:, None]
    same(dumps.load(path), expected)
    same(dumps.load(path, shape=(15, 16)), expected.reshape(15, 16))
    records = dumps.load_dump_tensors(path)
    assert [(r.core, r.values[0]) for r in records] == [(f"AIV-{c}", n) for c, n in calls]
    assert (records[0].desc, records[0].position) == (7, "UB")


def test_a_tile_in_two_calls_with_padded_rows(write):
    path = write(printed(ROW[:25]) + printed(ROW[25:]))
    same(dumps.load(path, shape=(5, 6), row_pitch=8), ROW.reshape(5, 8)[:, :6])


@pytest.mark.parametrize(
    ("data_type", "body", "expected"),
    [
        (
            "float16",
            "shape is [2, 3], dumpSize is 4, data is not enough\n[[1,2,3],\n[4,-,-]]",
            None,
        ),
        ("float16", "shape is [1, 3], dumpSize is 4, more than the shape\n[[1,2,3]]", [[1, 2, 3]]),
        ("int64", f"[{2**62 + 1}, -2, 3, 4]", [2**62 + 1, -2, 3, 4]),
        ("float8_e4m3fn", "[1.000000, 2.000000, 3.000000, 4.000000]", None),
        ("bfloat16", "[0.333984, -nan, 1e+02, .5]", np.array([0.334, -np.nan, 100, 0.5], bfloat16)),
    ],
)
def test_other_bodies(write, data_type, body, expected):
    path = write(f"DumpTensor: desc=1, addr=0, data_type={data_type}, dump_size=4\n{body}")
    same(dumps.load(path), np.asarray([1, 2, 3, 4] if expected is None else expected, data_type))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1.0, 2.0,", "truncated"),
        ("[8, 16, 32, 64]", "lacks DumpTensor's six decimals"),
        ("done\n[0.5, 0.25, 0.1, 0.2]", "lacks DumpTensor's six decimals"),
        ("[0.5, 0.25, 0.1, 0.2]\n[1.000000, 2.000000,", "truncated"),
        ("[1.000000, 2.000000,\n5, 6]", "lacks DumpTensor's six decimals"),
        ("[1.0, 2.0, 3.0]", "3 values, but its dump_size is 4"),
        ("[1.0, 2.0, 3.0, ...]", "replaced by '...'"),
        ("[[1.0], [2.0, 3.0, 4.0]]", "rows differ in length"),
        ("[1.0, , 3.0, 4.0]", "out of place"),
        ("[1.0, -, 3.0, 4.0]", "'-'"),
        ("[1.0, 2.0,\n42\n3.0, 4.0]", "no comma follows '42'"),
        ("[" * 9999 + "]" * 9999, "out of place"),
    ],
    ids=lambda value: value[:24],
)
def test_damage_is_named_with_its_line(write, body, message):
    path = write(f"start\nDumpTensor: desc=1, data_type=float32, dump_size=4\n{body}")
    refused_in_little_memory(path, f"line 2: .*{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.0 2.0\n", "no line with 'DumpTensor: desc='"),
        (printed(ROW, data_type="complex64"), "its type, complex64, is not read"),
        (printed(ROW, data_type="float8_e5m2"), "not values of float8_e5m2"),
        ("DumpTensor: desc=1, data_type=int8, dump_size=2\n[8, 16]\n[1, 2]", "several lists"),
        ("DumpTensor: desc=1, data_type=int8\n[0]\n[1, 2]", "several lists"),
        (printed(ROW) + printed(TILE), "desc_7 has several types"),
        (printed(ROW).replace("size=40", "size=99999999999"), "dump_size is 99999999999"),
        ("DumpTensor: desc=1, data_type=int8\n[300]", "300"),
        ("DumpTensor: desc=1, data_type=int8\n[1,\n2, 3, 4,done\n5]", "mixed with other text"),
    ],
    ids=lambda value: value[:24],
)
def test_other_texts_are_refused(write, text, message):
    refused_in_little_memory(write(text), message)


def test_endless_lines_are_refused_before_they_are_split(write):
    refused_in_little_memory(write(printed(ROW) + "\n" * 2**22), "lines; the limit", limit=2**24)


def test_one_call_of_a_desc_can_be_picked(write):
    path = write(head(1) + printed(TILE) + head(0) + printed(ROW, desc=8) + printed(TILE[::-1]))
    same(dumps.load(path, name="desc_7[0]"), TILE[::-1])
    same(dumps.load(f"{path}:desc_7[1]"), TILE)
    with pytest.raises(ValueError, match="has calls 0 to 1 of desc_7"):
        dumps.load(path, name="desc_7[2]")


@pytest.mark.parametrize("data_type", ["hifloat8", "float8_e8m0"])
def test_types_that_numpy_cannot_hold_read_as_float32(write, data_type):
    same(dumps.load(write(printed(ROW, data_type=data_type))), ROW)


def test_an_old_header_takes_whole_numbers_as_floats(write):
    path = write("DumpTensor: desc=5, addr=0, data_type=DT_FLOAT16, position=UB\n[40, 82]\n")
    same(dumps.load(path), np.float16([40, 82]))


def test_a_damaged_call_spares_the_others(write):
    path = write(printed(ROW, desc=1) + printed(ROW + 1)[:-30] + "\n" + printed(ROW + 2))
    with pytest.warns(UserWarning, match="left out: desc_7: the DumpTensor at line 3"):
        assert list(dumps.load_all(path)) == ["desc_1"]
    with pytest.warns(UserWarning, match="line 3"):
        assert [call.values[0] for call in dumps.load_dump_tensors(path)] == [0, 2]
    same(dumps.load(path, name="desc_7[1]"), ROW + 2)
    for name in ("desc_7", "desc_7[0]"):
        with pytest.raises(ValueError, match=r"line 3: .*truncated"):
            dumps.load(path, name=name)
