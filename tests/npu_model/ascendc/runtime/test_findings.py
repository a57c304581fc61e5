import dataclasses
import re
import types

import numpy as np
import pytest

from npu_model import ascendc
from npu_model.ascendc import child, debug_info, session
from tests.npu_model.ascendc.runtime.sources import KERNELS, ROWS, floats, kernel, line

LOAD = f"{line('the wrapped copy', 'wrappers.h')} from {line('loads')}"


def by_flags(skipped):
    return kernel("by_flags").launch({"x": ROWS[:2], "y": floats(2, 64), "skipped": skipped})


def faulty(fault, **settings):
    source = dataclasses.replace(kernel("faulty"), **settings) if settings else kernel("faulty")
    return source.launch({"x": ROWS[0], "y": None, "fault": fault})


@pytest.mark.parametrize(
    ("skipped", "event", "buffer", "calls"),
    [
        (1, "MTE2_V", "rowBuffer", [("DataCopy", LOAD), ("Muls", line("computes"))]),
        (2, "V_MTE2", "rowBuffer", [("Muls", line("computes")), ("DataCopy", LOAD)]),
        (3, "V_MTE3", "resultBuffer", [("Muls", line("computes")), ("DataCopy", line("stores"))]),
        (4, "MTE3_V", "resultBuffer", [("DataCopy", line("stores")), ("Muls", line("computes"))]),
    ],
)
def test_a_missing_flag_is_told_in_the_authors_terms(skipped, event, buffer, calls):
    hazard = by_flags(skipped).hazards.errors[0]
    assert [(call.call, call.line) for call in hazard.calls] == calls
    assert hazard.bytes.buffer == buffer
    assert hazard.fix.startswith(f"SetFlag<HardEvent::{event}>(id) after the first call")
    assert hazard.message.startswith(f"nothing makes {calls[1][0]}")
    assert calls[1][1] in str(hazard)


@pytest.mark.slow
def test_lines_are_the_same_without_binutils(monkeypatch):
    pytest.importorskip("elftools")
    expected = by_flags(1).hazards
    monkeypatch.setattr(debug_info, "shutil", types.SimpleNamespace(which=lambda _: None))
    assert by_flags(1).hazards == expected


def test_with_every_flag_there_is_no_finding():
    assert by_flags(0).hazards == []


def test_without_auto_sync_the_scalar_unit_needs_flags():
    assert kernel("stores").launch({"y": floats(8)}).hazards == []
    source = dataclasses.replace(kernel("stores"), auto_sync=False)
    fixes = {hazard.fix.partition("(")[0] for hazard in source.launch({"y": floats(8)}).hazards}
    assert fixes == {f"SetFlag<HardEvent::{event}>" for event in ("V_S", "S_MTE3", "V_MTE3")}


def polls(writer, how):
    arguments = {"x": ROWS[0], "y": floats(64), "workspace": floats(64), "words": np.zeros(2, "i4")}
    return kernel("polls").launch(arguments | {"writer": writer, "how": how}, block_dim=2)


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("how", [0, 1], ids=["GetValue", "ReadGmByPassDCache"])
def test_polling_gm_is_a_wait_for_the_other_core(writer, how):
    launch = polls(writer, how)
    np.testing.assert_array_equal(launch.outputs["y"], ROWS[0])
    assert launch.outputs["words"].tolist() == [7, 8 * how]
    assert launch.hazards == []
    assert launch.notes[0].startswith(f"{line('polls')} polls GM")
    assert any(step.line == line("hands over") for step in launch.estimate.critical_path)


@pytest.mark.parametrize(
    ("how", "kind", "comment"),
    [(2, "-after-", "hands over"), (3, "stale-cache", "polls"), (4, "-after-", "looks once")],
    ids=["the word overtakes the row", "the cache is not cleaned", "one read is no wait"],
)
def test_faults_in_polling(how, kind, comment):
    errors = polls(0, how).hazards.errors
    assert line(comment) in [
        call.line for each in errors if kind in each.kind for call in each.calls
    ]


def test_a_read_past_a_tensor_is_an_error_but_is_executed():
    launch = kernel("overreads").launch({"x": ROWS[0, :60], "y": floats(64)})
    np.testing.assert_array_equal(launch.outputs["y"], [*ROWS[0, :60], *[np.nan] * 4])
    assert "it reads outside x" in launch.hazards.errors[0].message


def test_a_wait_that_hangs_has_a_finding_and_no_time():
    launch = by_flags(5)
    (hazard,) = launch.hazards
    assert (hazard.kind, hazard.calls[0].line) == ("unmatched-flag", line("waits for nothing"))
    assert "No modelled time: by_flags would hang: the flag of WaitFlag" in str(launch)
    assert launch.to_dict()["estimate"] is None


@pytest.mark.parametrize(
    ("how", "comment"), [(2, "shares"), (3, "meets without block 0"), (5, "waits for a signal")]
)
def test_cores_that_do_not_meet(how, comment):
    arguments = {"x": ROWS[:2], "y": floats(2, 64), "workspace": floats(2, 64), "how": how}
    errors = kernel("rotate").launch(arguments, block_dim=2).hazards.errors
    assert line(comment) in [call.line for hazard in errors for call in hazard.calls]


def test_vector_cores_that_the_cube_never_signals():
    a = np.eye(16, dtype=np.float16)
    launch = kernel("mixed").launch({"a": a, "b": a, "c": floats(256), "signals": False})
    (call,) = launch.hazards.errors[0].calls
    assert call.call == "CrossCoreWaitFlag"
    assert call.line.startswith(f"{line('waits for the cube')} from ")


@pytest.mark.parametrize(
    ("fault", "comment", "kind", "words"),
    [
        (0, "cut", "truncated", "65544 does not fit a parameter of 16 bits, and C++ cuts it to 8"),
        (1, "far outside", "out-of-bounds", "it reads outside x"),
        (2, "past the buffer", "out-of-bounds", "it writes outside queue"),
        (3, "too deep", "queue-overflow", "as its depth, 1"),
        (4, "no cube", "unsupported", "the launch has no cube cores"),
    ],
)
def test_faults_that_the_kernel_survives(fault, comment, kind, words):
    hazard = faulty(fault).hazards.errors[0]
    assert (hazard.kind, hazard.calls[0].line) == (kind, line(comment))
    assert words in hazard.message


@pytest.mark.parametrize(
    ("fault", "comment", "words"),
    [
        (10, "empty queue", "DeQue on an empty queue"),
        (11, "no free slot", "AllocTensor finds none"),
        (12, "no memory", "given no memory"),
        (13, "null tensor", "GlobalTensor that is null"),
        (14, "null pointer", "invalid address"),
        (15, "wild pointer", "outside its tensor"),
        (16, "division", "divides an integer by zero"),
        (17, "assertion", "zero == 1 failed"),
        (18, "event id", "SetFlag on the 910B3: the event id must be from 0 to 7; got 9"),
    ],
)
def test_faults_that_end_it(fault, comment, words):
    with pytest.raises(ascendc.KernelError, match=f"^{line(comment)}: .*{words}"):
        faulty(fault)


def test_reading_an_unwritten_value_is_a_warning_and_the_report_says_that_inputs_matter():
    launch = faulty(5)
    (hazard,) = launch.hazards
    assert (hazard.kind, hazard.severity) == ("unwritten", "warning")
    assert (hazard.calls[0].call, hazard.calls[0].line) == ("GetValue", line("never written"))
    assert "hold for these inputs only" in str(launch)


def test_a_kernel_with_no_calls_has_a_report():
    assert "Checked all 0 calls" in str(kernel("idle").launch({}))


def test_what_is_not_modelled_is_named_with_its_line():
    message = f"^{line('refused')}: TPipe::InitSpmBuffer is not modelled$"
    with pytest.raises(ascendc.NotModelledError, match=message):
        faulty(20)


def test_endless_loops_end(monkeypatch):
    monkeypatch.setattr(child, "MAX_CALLS", 1000)
    monkeypatch.setattr(session, "MAX_ROUND_TRIPS", 10)
    with pytest.raises(ascendc.KernelError, match=f"^{line('spins')}: .* after 1 s"):
        faulty(19, time_limit_s=1)
    with pytest.raises(ascendc.NotModelledError, match=f"^{line('calls for ever')}: .* 1000 calls"):
        faulty(21)
    with pytest.raises(ascendc.NotModelledError, match=f"^{line('reads for ever')}: .* 10 times"):
        faulty(22)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": 3}, "x must be an array, empty.* got 3"),
        ({"x": [1.0, 2.0]}, "x must be an array, whose type"),
        ({"x": np.array(["a"])}, "x must hold numbers"),
        ({"x": {"rows": 1}}, "does not show which struct"),
        ({"tiles": 65536}, "tiles must be a whole number from 0 to 65535; got 65536"),
        ({"tiles": -1}, "from 0 to 65535; got -1"),
        ({"tiles": 1.5}, "got 1.5"),
        ({"factor": None}, "factor must be a number; got None"),
        ({"factor": "2"}, "factor must be a number"),
        ({"z": 1}, "scale takes x, y, tiles, factor; got x, y, tiles, factor, z"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernel("scale").launch({"x": ROWS, "y": floats(64), "tiles": 1, "factor": 1} | change)


@pytest.mark.parametrize(
    ("entry", "message"),
    [(None, "several kernels"), ("scales", "must be one of scale, "), ("fields", "is a template")],
)
def test_a_bad_entry_is_named(entry, message):
    with pytest.raises(ValueError, match=message):
        kernel(entry).launch({})


OVERLOADS = """
template <int n> __global__ void fill(__gm__ int* y) { *y = n; }
extern "C" __global__ void fill(__gm__ int* y) { *y = 1; }
namespace own {
using Word = int;
template <class T> __aicore__ void helped(T* y, T n) { *y = n; }
__global__ void helped(__gm__ Word* y) { helped(y, 2); }
}
__global__ void twice(__gm__ int* y) {}
__global__ void twice(__gm__ int* y, int n) {}
"""


def test_a_kernel_is_told_from_other_functions_of_its_name(tmp_path):
    (path := tmp_path / "k.cpp").write_text(OVERLOADS)
    for entry, value in [("fill", 1), ("helped", 2), ("fill<3>", 3)]:
        launch = ascendc.load(path, entry).launch({"y": ascendc.empty(1, "int32")})
        assert launch.outputs["y"] == value
    with pytest.raises(ValueError, match=r"between twice\(int ?\*\) and twice\(int ?\*, int\)"):
        ascendc.load(path, "twice").launch({})
    with pytest.raises(ValueError, match="own::helped is no template"):
        ascendc.load(path, "helped<int>").launch({})


def test_a_call_with_template_arguments_is_found_by_its_tensors_namespace(tmp_path):
    (path := tmp_path / "k.cpp").write_text("""
template <class T> struct Exp { Exp(T) {} };
template <class T> void sum(AscendC::LocalTensor<T> x) { ReduceSum<T>(x, x, x, 8); }
__global__ void k() {
    AscendC::LocalTensor<float> x(AscendC::TPosition::VECIN, 0, 64);
    Duplicate<float>(x, 1, 64);
    Adds<float, true>(x, x, 1, 64);
    sum(x), Exp<int>(1);
}""")
    counts = ascendc.load(path).launch({}).program.counts()
    assert [counts[call] for call in ("duplicate", "adds", "reduce_sum")] == [1, 1, 1]


def test_a_function_of_another_file_is_named_with_the_cure(tmp_path):
    (path := tmp_path / "k.cpp").write_text("void other(); int main() { other(); }")
    with pytest.raises(ascendc.CompileError, match=r"^undefined .*other.*includes them all"):
        ascendc.load(path).run()


def test_the_estimate_and_the_findings_use_the_reports_words():
    launch = by_flags(1)
    assert str(launch.estimate) in str(launch)
    assert "DataCopy at " in str(launch.estimate)
    assert "(function by_flags, pipe V" in str(launch.hazards)
    assert not re.search("stage|data_copy", str(launch))
    assert "DataCopy" in {step["call"] for step in launch.to_dict()["estimate"]["critical_path"]}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("AscendC::Frobnicate(1);", "Frobnicate"),
        ("AscendC::LocalTensor<float>().SetValue(0, &x);", "cast"),
        ('#include "absent.h"', "absent.h"),
        ("k<<<1>>(x);", "<<< has no >>>"),
    ],
)
def test_a_compile_error_has_the_authors_line(tmp_path, statement, message):
    (tmp_path / "k.cpp").write_text(f"__global__ void k(GM_ADDR x) {{\n{statement}\n}}\n")
    with pytest.raises(ascendc.CompileError, match=f"^k.cpp:2: error: .*{message}"):
        ascendc.load(tmp_path / "k.cpp").check_syntax()


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path):
    text = "// 算子\n__global__ void k(__gm__ int* y) {\n    *y = N;\n    AscendC::Trap();\n}\n"
    path = tmp_path / "我的 算子" / "核 1.cpp"
    path.parent.mkdir()
    path.write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(ascendc.KernelError, match=r"^核 1\.cpp:4: the kernel called Trap"):
        ascendc.load(path, define={"N": 3, "T": 1}).launch({"y": ascendc.empty(1, "int32")})
    path.write_text(text, "gbk")
    assert ascendc.load(path).parameters == ("y",)
    path.write_text(text, "utf-16")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        ascendc.load(path)


def test_without_a_compiler_it_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(FileNotFoundError, match=r"install g\+\+ or clang\+\+, .*ziglang"):
        ascendc.load(KERNELS / "kernels.cpp").check_syntax()
