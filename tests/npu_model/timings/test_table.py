import codecs
import csv
import dataclasses
import io
import json
import random
import re
import zipfile

import openpyxl
import pytest

from npu_model.timings import sheets
from npu_model.timings.measurement import Measurement
from npu_model.timings.table import read_table
from tests.datasets import read_text

HEADER = [
    *("id", "source", "chip", "cores", "op", "kernel", "dtype", "out_dtype"),
    *("shape", "params", "time_us", "pipes_us"),
]
PARAMS = '{"b_layout":"nk","handoff":"GM","l1":"L1 filled"}'
CELLS = [
    HEADER,
    ["1", "", "A3", "20", "matmul", "", "f16", "f32", '{"m":8,"k":64,"n":1}', PARAMS, "15.901", ""],
    ["2", "", "", "", "softmax", "", "bf16", "", '{"x":[8,512]}', "", "4294.6", '{"MTE2":1.5}'],
    ["3", "", "", "", "add", "", "f32", "", '{"inputs":[[4]],"out":[4]}', "", "", ""],
]
ROWS = [
    Measurement(
        id="1", chip="A3", cores=20, op="matmul", dtype="f16", out_dtype="f32",
        shape={"m": 8, "k": 64, "n": 1}, params=json.loads(PARAMS), time_us=15.901,
    ),
    Measurement(
        id="2", op="softmax", dtype="bf16", shape={"x": [8, 512]}, time_us=4294.6,
        pipes_us={"MTE2": 1.5},
    ),
    Measurement(id="3", op="add", dtype="f32", shape={"inputs": [[4]], "out": [4]}),
]  # fmt: skip


def as_csv(cells=CELLS, **form):
    text = io.StringIO()
    csv.writer(text, **form).writerows(cells)
    return text.getvalue()


def as_workbook(cells):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Timings"], [], *cells]:
        sheet.append([float(c) if c[:2].isdigit() else c or None for c in row])
    book.save(data)
    return data.getvalue()


def in_german(text):
    return text.replace("15.901", "15,901").replace("4294.6", "4.294,6")


CLEAN = as_csv()
SAVED = {
    "clean": CLEAN,
    "semicolons": as_csv(delimiter=";"),
    "decimal commas": in_german(as_csv(delimiter=";")),
    "quoted decimal commas": in_german(as_csv(quoting=csv.QUOTE_ALL)),
    "thousands": as_csv(quoting=csv.QUOTE_ALL).replace("4294.6", "4,294.60"),
    "bars": as_csv(delimiter="|"),
    "Excel's hint": "sep=;\r\n" + as_csv(delimiter=";"),
    "capitals": CLEAN.upper(),
    "spelled header": CLEAN.replace("time_us", "Time (µs)").replace("out_dtype", " Out Dtype"),
    "title": 'Timings, "May,,\n,,,\n' + CLEAN,
    "empty rows": CLEAN.replace("\r\n", "\r\n\r\n,,,,\r\n  \r\n"),
    "repeated header": as_csv([*CELLS[:2], HEADER, *CELLS[2:]]),
    "joined under another order": as_csv(CELLS[:2])
    + as_csv([row[::-1] for row in [HEADER, *CELLS[2:]]]),
    "joined with other separators": as_csv(CELLS[:2])
    + in_german(as_csv([HEADER, *CELLS[2:]], delimiter=";")),
    "full-width": CLEAN.replace("15.901", "\uff11\uff15\uff0e901").replace("add", "\uff41dd"),
    "N/A": as_csv([[cell or "N/A" for cell in row] for row in CELLS]),
    "more columns": as_csv(
        [["", *HEADER[::-1], "note"], *(["7", *row[::-1], "two\nlines", ""] for row in CELLS[1:])]
    ),
    "spaces": as_csv([[f" {cell}\u00a0" for cell in row] for row in CELLS]),
    "old Mac lines": CLEAN.replace("\r\n", "\r"),
    "from pandas": CLEAN.replace('""', "'").replace(",20,", ",20.0,").replace(",f16", ",float16"),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "Excel's Unicode text": as_csv(delimiter="\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "workbook": as_workbook(CELLS),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_alike_however_it_was_saved(read, form):
    assert read(SAVED[form]) == ROWS


def labelled(*ids):
    return as_csv([HEADER, *([name, *CELLS[2][1:]] for name in ids)])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("实验室", "gbk"),
        ("矩阵乘", "gbk"),
        ("喆堃镕的實驗記錄", "gbk"),
        ("café", "cp1252"),
        ("Müller", "cp1252"),
    ],
)
def test_excels_code_pages_are_detected_with_a_warning(read, name, encoding):
    with pytest.warns(UserWarning, match="was read as .*give --encoding"):
        assert read(labelled(name, "b").encode(encoding))[0].id == name


@pytest.mark.filterwarnings("error")
def test_a_given_encoding_is_used_as_it_is(read):
    assert read(labelled("São Paulo").encode("cp1252"), encoding="cp1252")[0].id == "São Paulo"
    with pytest.raises(ValueError, match="it is not utf-8 text"):
        read(labelled("实验室").encode("gbk"), encoding="utf-8")
    with pytest.raises(ValueError, match=r"encoding must be a name such as .*; got 'hex'"):
        read(CLEAN, encoding="hex")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["qk²", "None", "-", "déjà vu", "€5", "\u2126\uf900", "\uff08旧\uff09"]
)
def test_labels_stay_as_typed(read, name):
    assert read(labelled(name))[0].id == name


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        (["a", "a", "a#2", "a"], ["a", "a#3", "a#2", "a#4"]),
        (["", "1", ""], ["1#2", "1", "3"]),
        (["é", "e\u0301"], ["é", "é#2"]),
    ],
)
def test_a_made_up_id_is_none_that_the_table_has(read, typed, ids):
    assert [row.id for row in read(labelled(*typed))] == ids


@pytest.mark.parametrize("row", ["Total,,,,,,,,,,4310.5,", ",,,,合计,,,,,,4310.5,"])
def test_a_row_of_totals_has_no_time(read, row):
    *rows, total = read(CLEAN + row)
    assert (rows, total.time_us) == (ROWS, None)
    assert "a total or a note" in total.flaw


def workbook_with(rows, change=lambda sheet: None):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in [["op", "shape", "cores", "time_us"], *(["load", '{"x":[1]}', *x] for x in rows)]:
        book.active.append(row)
    change(book.active)
    book.save(data)
    return data.getvalue()


def test_a_formula_needs_its_stored_result(read):
    data = workbook_with([["=4*5", 2], [20, "=15/2"]])
    assert ["the formula =" in row.flaw for row in read(data)] == [True, True]
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as to:
        for name in old.namelist():
            to.writestr(
                name, re.sub(rb"(15/2</f>)<v ?(/>|></v>)", rb"\1<v>7.5</v>", old.read(name))
            )
    assert [(bool(row.flaw), row.time_us) for row in read(new.getvalue())] == [
        (True, 2),
        (False, 7.5),
    ]


def test_a_workbooks_numbers_say_nothing_of_the_marks_in_its_text(read):
    assert [row.time_us for row in read(workbook_with([[1, 7.5], [1, "1,234"]]))] == [7.5, None]
    assert [row.time_us for row in read(workbook_with([[1, "7,5"], [1, 1.234]]))] == [7.5, 1.234]


def test_a_merged_cell_holds_for_each_of_its_rows(read):
    data = workbook_with([[20, 1], [None, 2], [None, 3]], lambda sheet: sheet.merge_cells("C2:C3"))
    assert [row.cores for row in read(data)] == [20, 20, None]


def test_a_second_sheet_of_timings_is_not_passed_over_silently(read):
    data = workbook_with([[1, 2]], lambda sheet: sheet.parent.copy_worksheet(sheet))
    with pytest.warns(UserWarning, match="only the sheet 'Sheet' was read"):
        assert len(read(data)) == 1


def test_the_published_table_is_read_whole(read):
    text = read_text("timings/published.csv")
    for row, cells in zip(read(text), csv.DictReader(io.StringIO(text)), strict=True):
        assert (row.id, row.flaw, row.time_us) == (cells["id"], "", float(cells["time_us"]))
        assert row.l2 == cells["l2"]
        for name in ("shape", "params", "pipes_us"):
            assert getattr(row, name) == json.loads(cells[name] or "{}")


def test_only_op_and_shape_are_needed(read):
    assert read('shape;op\n{"x":[4]};softmax') == [
        Measurement(id="1", op="softmax", shape={"x": [4]})
    ]


def test_repeated_ids_are_told_apart(read):
    assert [row.id for row in read(as_csv([*CELLS, CELLS[1]]))] == ["1", "2", "3", "1#2"]


@pytest.mark.parametrize(
    ("times", "separator", "first"),
    [
        (["1.234"], ",", 1.234),
        (["1.234"], ";", 1.234),
        (["1,234"], ";", 1.234),
        (["1,234", "2,5"], ",", 1.234),
        (["1,234", "2.5"], ",", 1234),
        (["1 234,5"], ";", 1234.5),
        (["1.2E+03"], ",", 1200),
        (["4.5 us"], ",", 4.5),
        (["1,234"], ",", None),
        (["1.234", "2,5"], ";", None),
        (["1,234", "2,5", "2.5"], ",", None),
    ],
)
def test_marks_in_numbers_follow_the_table_or_are_refused(read, times, separator, first):
    cells = [["op", "shape", "time_us"], *(["load", '{"x":[1]}', time] for time in times)]
    row = read(as_csv(cells, delimiter=separator))[0]
    assert row.time_us == first
    assert ("mark between thousands" in row.flaw) == (first is None)


@pytest.mark.parametrize(
    ("column", "cell", "flaw"),
    [
        ("time_us", "fast", "time_us must be a number of 0 or more; got 'fast'"),
        ("time_us", "10³", "time_us must be a number"),
        ("shape", '{"m":8,"k":64,"n":1,"M":9}', "with each key once"),
        ("shape", '{"m":2⁸,"k":64,"n":1}', "shape must be a JSON object"),
        ("time_us", "-3", "time_us must be a number"),
        ("time_us", "1e999", "time_us must be a number"),
        ("time_us", "0", "time_us must be above 0"),
        ("cores", "2.5", "cores must be a whole number"),
        ("op", "", "op is empty"),
        ("dtype", "int8", "type int8 is not modelled"),
        ("shape", "8x64x1", "shape must be a JSON object"),
        ("shape", "[" * 9999, "shape must be a JSON object"),
        ("shape", '{"m":8,"k":64}', "lacks n"),
        ("shape", '{"m":8,"k":0,"n":1}', "shape's k must be a whole number above 0"),
        ("shape", '{"b":"x","m":8,"k":1,"n":1}', "shape's b must be"),
        ("params", "__import__('os')", "params must be a JSON object"),
        ("pipes_us", '{"DMA":1}', "a key of pipes_us must be one of S, V"),
        ("pipes_us", '{"V":-1}', "pipes_us's V must be"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_cell_is_its_rows_flaw_and_spares_the_others(read, column, cell, flaw):
    bad = [cell if name == column else old for name, old in zip(HEADER, CELLS[1], strict=True)]
    first, *others = read(as_csv([HEADER, bad, *CELLS[2:]]))
    assert flaw in first.flaw
    assert (first.id, others) == ("1", ROWS[1:])


def test_an_axis_must_exist(read):
    assert "axis must be from -1 to 0" in read('op;shape\nsoftmax;{"x":[4],"axis":1}')[0].flaw


def test_cells_past_the_last_column_are_a_flaw(read):
    assert "4 cells under 3 columns" in read('op,shape,time_us\nload,{"x":[4]},4,5')[0].flaw


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "it is empty"),
        ("a,b\n1,2", "no header names the columns op and shape"),
        ("op,shape,Op\n", "2 columns named op"),
        ("op,shape,time_ms\n", "times are in ms"),
        (CLEAN.replace("15.901", '"15.901'), "line 2 has a quote"),
        (CLEAN[:-20] + "\n\n", "line 4 has a quote that is not closed"),
        ('"op,shape"\n', "quoted as one cell"),
        (CLEAN.encode("utf-16")[:-1], "is damaged or cut short"),
        (CLEAN.rstrip() + CLEAN, "line 4 holds both a row and a header"),
        (CLEAN + CLEAN.replace("time_us", "time_ms"), "times are in ms"),
        ("op,shape,Time (seconds)\n", "times are in seconds"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"\xd0\xcf\x11\xe0", r"\.xls .* save it as CSV"),
        (SAVED["workbook"][:-50], r"no sound \.xlsx workbook"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_no_table_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"cannot read .*table.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("limit", "value", "content"),
    [
        ("MAX_ROWS", 2, CLEAN),
        ("MAX_BYTES", 100, CLEAN),
        ("MAX_BYTES", len(SAVED["workbook"]), SAVED["workbook"]),
    ],
    ids=["rows", "bytes", "unpacked bytes"],
)
def test_size_limits(read, monkeypatch, limit, value, content):
    monkeypatch.setattr(sheets, limit, value)
    with pytest.raises(ValueError, match="over the limit"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read .*none\.csv"):
        read_table(tmp_path / "none.csv")


@pytest.mark.filterwarnings("ignore:the table is not Unicode")
def test_damage_to_one_row_never_loses_or_changes_another(read):
    rng, lines, flawed = random.Random(0), CLEAN.encode().splitlines(keepends=True), 0
    for _ in range(1000):
        line = bytearray(lines[2].rstrip())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(1, len(line))
            line[at : at + rng.randint(0, 3)] = rng.choices(b'",;\t{}[]:-.e09 \0\xff', k=2)
        try:
            first, damaged, last = read(b"".join([*lines[:2], line, b"\r\n", lines[3]]))
        except ValueError as error:
            assert "line 3 has a quote" in str(error)  # noqa: PT017
            continue
        flawed += bool(damaged.flaw)
        assert last == ROWS[2]
        assert first == ROWS[0] or "mark between thousands" in first.flaw
        json.dumps(dataclasses.asdict(damaged), allow_nan=False)
    assert flawed > 300
