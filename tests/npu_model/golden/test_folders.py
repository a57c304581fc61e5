import codecs
import itertools
import json
import shutil

import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from examples import rmsnorm
from gdr_jax.tiling.tiles import CHUNK, chunk_paths
from npu_model.golden import diagnose_folder, write_cases
from npu_model.testing import cases, parametrize

SOFTMAX, COLUMNS = softmax_jax.KERNEL, softmax_jax.Problem((2, 700, 40), 1, "float16")


@pytest.fixture
def folder(tmp_path):
    write_cases(tmp_path / "cases", itertools.islice(cases(SOFTMAX, COLUMNS), 3))
    return tmp_path / "cases"


def test_raw_files_hold_what_the_manifest_says(folder):
    entry = json.loads((folder / "manifest.json").read_text())["cases"]["flat"]
    x, y = (
        np.fromfile(folder / "flat" / path, "<f2").reshape(entry["inputs"]["x"]["shape"])
        for path in ("input/x.bin", "golden/y.bin")
    )
    assert np.array_equal(y, softmax_jax.softmax(x, **entry["arguments"]))


def test_a_folder_is_read_back_with_the_authors_outputs(folder):
    with pytest.raises(ValueError, match=r"no outputs yet.*typical.output.y\.bin"):
        diagnose_folder(SOFTMAX, folder)
    shutil.copy(folder / "typical/golden/y.bin", folder / "typical/output")
    x = np.fromfile(folder / "flat/input/x.bin", np.float16).reshape(COLUMNS.shape)
    np.save(
        folder / "flat/output/y.npy",
        SOFTMAX.faults["last_bin_dropped"].outputs({"x": x, "axis": 1})["y"],
    )
    manifest = folder / "manifest.json"
    manifest.write_bytes(codecs.BOM_UTF8 + manifest.read_bytes().replace(b"\n", b"\r\n"))
    found = diagnose_folder(SOFTMAX, folder)
    assert (found.verdict, found.not_run) == ("bug", ("far_below_zero",))
    assert [d.fault for d in found.cases.values()] == [None, "last_bin_dropped"]
    assert diagnose_folder(SOFTMAX, folder, case="typical").verdict == "bit-equal"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "must have format_version 1; got 2"),
        ('"softmax"', '"gdr"', "holds cases of gdr, not of softmax"),
        ('"flat"', '"../flat"', "is damaged: .*name must be"),
        ('"arguments"', '"args"', "is damaged: it lacks 'arguments'"),
        ('"step16"', '"step17"', "is damaged: mmad must be"),
        ("{", "", "is not valid JSON"),
    ],
)
def test_a_damaged_manifest_is_refused(folder, old, new, message):
    shutil.copy(folder / "typical/golden/y.bin", folder / "typical/output")
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        diagnose_folder(SOFTMAX, folder)


def test_nothing_is_half_written_or_overwritten(folder):
    def interrupted():
        yield next(cases(SOFTMAX, COLUMNS))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_cases(folder.parent / "more", interrupted())
    with pytest.raises(FileExistsError, match="name a new or an empty folder"):
        write_cases(folder, cases(SOFTMAX, COLUMNS))
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("heads", [1, 3, 16])
def test_the_delta_rules_cases_take_every_path(heads):
    problem = gdr_jax.Problem((128,), 1, heads, 96, 16)
    tiling, taken = gdr_jax.default_tiling(problem), set()
    for case in cases(gdr_jax.KERNEL, problem):
        sizes = gdr_jax.KERNEL.problem_of(case.inputs)
        taken |= {chunk_paths(sizes, tiling, c.rows) for c in gdr_jax.exact.chunks(sizes.lengths)}
    assert taken >= {chunk_paths(problem, tiling, rows) for rows in range(1, CHUNK + 1)}


def test_softmaxs_cases_take_each_of_the_vendors_templates():
    problems = (COLUMNS, softmax_jax.Problem((4, 100), -1, "float32"))
    sizes = (SOFTMAX.problem_of(case.inputs) for p in problems for case in cases(SOFTMAX, p))
    taken = {softmax_jax.default_tiling(problem).template for problem in sizes}
    assert taken == set(softmax_jax.tiling.tiles.TEMPLATES) - {"ara_online"}


def test_a_matmul_case_is_split_along_k():
    *_, case = cases(streamk_jax.KERNEL, streamk_jax.Problem(8, 8, 8, "float16"))
    assert streamk_jax.default_tiling(case.kernel.problem_of(case.inputs)).scheduler == "stream_k"


def test_a_kernel_without_cases_for_gives_its_own_cases():
    assert [case.name for case in cases(rmsnorm.KERNEL)] == ["normal"]
    with pytest.raises(ValueError, match="has no cases_for"):
        cases(rmsnorm.KERNEL, rmsnorm.Problem(3, 64))
    with pytest.raises(TypeError, match=r"problem must be a softmax_jax\..*Problem"):
        cases(SOFTMAX, (2, 700, 40))


def plain_softmax(x, axis, subtract=np.max):
    with np.errstate(all="ignore"):
        e = np.exp(np.float32(x) - subtract(x, axis, keepdims=True))
        return (e / e.sum(axis, keepdims=True)).astype(x.dtype)


@pytest.mark.slow
@parametrize(SOFTMAX, COLUMNS)
def test_a_plain_softmax_passes_the_ready_cases(case):
    assert case.check(plain_softmax(**case.inputs)).verdict != "bug"


def test_a_ready_case_fails_with_the_place():
    (case,) = (case for case in cases(SOFTMAX, COLUMNS) if case.name == "late_maximum")
    with pytest.raises(AssertionError, match=r"case late_maximum .*\nBug: y first goes wrong"):
        case.check(plain_softmax(**case.inputs, subtract=np.min))
