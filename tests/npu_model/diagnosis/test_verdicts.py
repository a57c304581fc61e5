"""Verdicts, places and causes, on the two kernels that compile quickly and on a user's own."""

import dataclasses
import functools
import json

import ml_dtypes
import numpy as np
import pytest

import softmax_jax
import streamk_jax
from examples import rmsnorm
from npu_model import EXACT, FLOAT32, Arithmetic, diagnose, intermediates
from npu_model.diagnosis.error_map import draw
from npu_model.diagnosis.verdicts import Diagnoser
from softmax_jax.diagnosis.cases import random_inputs as logits
from streamk_jax.diagnosis.cases import random_inputs as operands

SOFTMAX, MATMUL = softmax_jax.KERNEL, streamk_jax.KERNEL
COLUMNS = softmax_jax.Problem((2, 700, 40), 1, "float16")
PRODUCT = streamk_jax.Problem(48, 32, 96, "float16", bias=True)
# Six tiles on four cores: the last two are split in two.
TILING = streamk_jax.Tiling(4, 16, 16, 16, 48, 16)
# Each known fault would cost a compile.
BARE_MATMUL = dataclasses.replace(MATMUL, faults={"bias_left_out": MATMUL.faults["bias_left_out"]})


@functools.cache
def softmax_call(**options):
    inputs = logits(COLUMNS, **options)
    return Diagnoser(SOFTMAX, inputs), inputs


def matmul_call(inputs=None):
    inputs = inputs or operands(PRODUCT)
    return Diagnoser(BARE_MATMUL, inputs, tiling=TILING), inputs


def right(diagnoser):
    return diagnoser.runs_for(()).reference[diagnoser.kernel.outputs[0]].copy()


def test_the_reference_is_bit_equal_however_it_is_passed():
    diagnoser, _ = softmax_call()
    y = right(diagnoser)
    for observed in (y, (y,), {"y": y}, {"y": y.ravel()}, {"y": y[None]}, np.float32(y)):
        found = diagnoser.diagnose(observed)
        assert (found.verdict, found.stage, found.place, found.fault) == ("bit-equal", *[None] * 3)


@pytest.mark.slow
def test_other_correct_implementations_are_rounding():
    diagnoser, inputs = softmax_call()
    e = np.exp(np.float32(inputs["x"]))
    assert diagnoser.diagnose(np.float16(e / e.sum(1, keepdims=True))).verdict == "rounding"
    flipped = right(diagnoser)
    flipped.view(np.uint16)[np.random.default_rng(0).random(flipped.shape) < 0.05] ^= 1
    assert diagnoser.diagnose(flipped).verdict == "rounding"


def test_another_template_is_named():
    diagnoser, inputs = softmax_call()
    found = diagnoser.diagnose(SOFTMAX.reference(**inputs, template="ara_online"))
    assert (found.verdict, found.resembles) == ("rounding", "template ara_online")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("last_bin_dropped", {}),
        ("fold_bins_dropped", {}),
        ("wrong_cache_slot", {}),
        ("sum_in_16_bits", {}),
        ("truncating_cast", {}),
        ("last_axis", {}),
        ("max_not_subtracted", {"mean": 200}),
    ],
)
def test_a_known_fault_is_named(name, options):
    diagnoser, inputs = softmax_call(**options)
    found = diagnoser.diagnose(SOFTMAX.faults[name].outputs(inputs))
    assert (found.verdict, found.fault, found.stage) == ("bug", name, SOFTMAX.faults[name].stage)
    assert ("is not in the dump" in found.summary) == (found.stage != "y")
    assert bool(found.notes) == (name == "max_not_subtracted")


def test_a_fault_that_is_only_similar_is_not_named():
    diagnoser, inputs = softmax_call()
    and_a_stale_row = np.array(SOFTMAX.faults["last_bin_dropped"].outputs(inputs)["y"])
    and_a_stale_row[0, 5] = and_a_stale_row[0, 4]
    for y in (2 * right(diagnoser), np.zeros(COLUMNS.shape, np.float16), and_a_stale_row):
        found = diagnoser.diagnose(y)
        assert (found.verdict, found.fault, found.stage) == ("bug", None, None)
        assert "No known fault" in str(found)


def test_one_wrong_softmax_is_placed():
    diagnoser, _ = softmax_call()
    y = right(diagnoser)
    y[1, :, 33] *= np.float16(1.003)
    found = diagnoser.diagnose(y)
    tile = 40 // diagnoser.guide.tiles.tile_len + 1 + 33 // diagnoser.guide.tiles.tile_len
    assert [found.extent[word] for word in ("a1", "a0", "tile")] == ["1", "33", str(tile)]
    assert json.loads(json.dumps(found.to_dict()))["place"]["a0"] == 33


def test_a_common_factor_is_noted():
    diagnoser, inputs = softmax_call()
    y = np.float16(SOFTMAX.definition(**inputs) * 11.3)
    assert diagnoser.diagnose(y).notes == ("All of y is the reference's times 11.3.",)
    y[0, 5] = y[0, 4]
    assert diagnoser.diagnose(y).notes == ()


def test_a_fault_that_fits_one_output_alone_is_noted():
    def both(x, tiling=None, arithmetic=EXACT):
        return arithmetic.narrow(x, "float16"), arithmetic.narrow(-x, "float16")

    def flipped(inputs, **options):
        return dict(zip("ab", both(inputs["x"][::-1], **options), strict=True))

    faults = {"flipped": dataclasses.replace(SOFTMAX.faults["last_axis"], outputs=flipped)}
    forms = {"definition": lambda x: (np.float64(x), -np.float64(x)), "reference": both}
    kernel = dataclasses.replace(
        rmsnorm.KERNEL, **forms, outputs=("a", "b"), faults=faults, problem_of=dict
    )
    dump = flipped({"x": LOGITS}) | {"a": np.float16(LOGITS + 1)}
    found = diagnose(kernel, {"x": LOGITS}, dump)
    assert (found.verdict, found.fault) == ("bug", None)
    assert [note.split(":")[0] for note in found.notes] == ["Taken alone, b fits flipped"]


LOGITS = np.random.default_rng(0).standard_normal((16, 512), np.float32)


def float32_softmax(x):
    """A diagnoser, and the result of a running sum."""
    e, kernel = np.exp(x - x.max(1, keepdims=True)), dataclasses.replace(SOFTMAX, faults={})
    return Diagnoser(kernel, {"x": x}), e / np.cumsum(e, axis=1)[:, -1:]


def test_a_few_ulps_are_a_bug_only_if_all_rows_share_them():
    diagnoser, running = float32_softmax(LOGITS)
    assert diagnoser.diagnose(running).verdict == "rounding"
    up_or_down = np.float32(1 + 5 * 2**-23 * (-1) ** np.arange(16)[:, None])
    assert diagnoser.diagnose(right(diagnoser) * up_or_down).verdict == "rounding"
    found = diagnoser.diagnose(right(diagnoser) * np.float32(1 + 5 * 2**-23))
    assert found.verdict == "bug"
    assert float(found.notes[0].split("times 1 +")[1][:-1]) == pytest.approx(5 * 2**-23, rel=0.05)


@pytest.mark.parametrize(("ulps", "verdict"), [(1.5, "rounding"), (2.75, "bug"), (-2.75, "bug")])
def test_a_common_factor_may_be_what_exp_and_div_make(ulps, verdict):
    diagnoser, _ = float32_softmax(LOGITS)
    y = np.float64(right(diagnoser)) * (1 + ulps * 2**-23)
    assert diagnoser.diagnose(np.float32(y)).verdict == verdict


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("peak_at", [0, -1])
def test_no_order_of_a_sum_is_taken_for_a_factor(peak_at, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(LOGITS.shape, np.float32) / 10 ** (seed % 3)
    x[:, peak_at] = rng.uniform(19.5, 20.5)
    diagnoser, _ = float32_softmax(x)
    e = np.exp(x - x.max(1, keepdims=True))
    for terms in (e, e[:, ::-1], e.reshape(16, -1, 8).sum(2)):
        assert diagnoser.diagnose(e / np.cumsum(terms, axis=1)[:, -1:]).verdict == "rounding"


def test_a_factor_that_the_order_of_a_sum_makes_is_rounding():
    swallowed = LOGITS / 100
    swallowed[:, 0] = 20
    diagnoser, running = float32_softmax(swallowed)
    assert np.allclose(running / right(diagnoser), 1 + 511 * np.exp(-20), rtol=0, atol=3 * 2**-23)
    assert diagnoser.diagnose(running).verdict == "rounding"
    diagnoser, _ = float32_softmax(np.tile(LOGITS[0], (16, 1)))
    assert diagnoser.diagnose(right(diagnoser) * np.float32(1 + 30 * 2**-23)).verdict == "rounding"


def test_an_order_that_loses_whole_ulps_keeps_the_references_other_errors():
    x = np.full(LOGITS.shape, -28 * np.log(2), np.float32)
    x[:, :128], x[:, 0], x[:, 1] = -60, 0, np.linspace(-9, -7, 16)
    diagnoser, _ = float32_softmax(x)
    e = np.float32(np.exp(np.float64(x)))
    running = e / np.cumsum(e, axis=1)[:, -1:]
    assert (running / right(diagnoser)).min() > 1 + 8 * 2**-23
    assert diagnoser.diagnose(running).verdict == "rounding"


@pytest.mark.parametrize("order", ["backwards", "shuffled"])
def test_a_product_that_swallows_the_others_may_come_first(order):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 2048), (2048, 16)))
    a[:, -1], b[-1] = rng.uniform(2e3, 4e3, (2, 16))
    diagnoser = Diagnoser(BARE_MATMUL, {"a": a, "b": b, "out_dtype": "float32"})
    terms = np.float32(a)[:, :, None] * np.float32(b)
    turns = np.arange(2048)[::-1] if order == "backwards" else rng.permutation(2048)
    c = np.cumsum(terms[:, turns], axis=1)[:, -1]
    assert diagnoser.diagnose(c).verdict == "rounding"
    assert diagnoser.diagnose(c * np.float32(1 + 2**-15)).verdict == "bug"


def test_nan_must_be_where_it_is_due_and_nowhere_else():
    inputs = logits(COLUMNS)
    inputs["x"][0, 3, 2] = np.nan
    diagnoser = Diagnoser(dataclasses.replace(SOFTMAX, faults={}), inputs)
    y = right(diagnoser)
    assert diagnoser.diagnose(np.nan_to_num(y)).verdict == "rounding"  # as a saturating cast gives
    assert diagnoser.diagnose(np.nan_to_num(y, nan=0.001)).extent["a0"] == "2"
    y[1, 9, 7] = np.nan
    assert diagnoser.diagnose(y).place["index"] == (1, 9, 7)


def test_the_first_wrong_stage_is_found_in_a_partial_dump():
    diagnoser, inputs = softmax_call()
    sums = np.array(intermediates(SOFTMAX, inputs)["bin_sums"])
    sums[1, 2, 5] = 0
    dump = intermediates(SOFTMAX, inputs, given={"bin_sums": sums})
    dump["bin_sums"] = np.ma.array(sums, mask=np.indices(sums.shape)[0] == 0)
    dump["bin_sums"].data[0] = np.nan
    found = diagnoser.diagnose(dump)
    assert (found.stage, found.place["index"], found.fault) == ("bin_sums", (1, 2, 5), None)
    assert [name for name, f in found.findings.items() if f.wrong] == ["bin_sums", "sum", "y"]
    assert "First wrong stage: bin_sums. The errors of sum and y may only follow" in found.summary
    assert draw(found._shown, "").axes[0].images[0].get_array().size == sums[1].size


def test_printed_intermediates_need_their_resolution():
    diagnoser, inputs = softmax_call()
    dump = {
        name: np.round(x, 6) for name, x in intermediates(SOFTMAX, inputs).items() if name != "y"
    }
    assert diagnoser.diagnose(dump).stage == "exponentials"
    found = diagnoser.diagnose(dump, resolution=dict.fromkeys(dump, 5e-7))
    assert found.verdict == "rounding"
    assert "exponentials is known only to within 5e-07" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_a_quiet_row_or_column_is_judged_by_its_own_error(axis):
    inputs = operands(PRODUCT)
    inputs["a"][37] /= 256
    inputs["b"][:, 21] /= 256
    inputs["bias"][:] = 0
    diagnoser, _ = matmul_call(inputs)
    c = right(diagnoser)
    np.moveaxis(c, axis, 0)[(37, 21)[axis]] *= np.float16(1.01)
    found = diagnoser.diagnose(c)
    assert found.findings["c"].nrmse < 1.01 * found.findings["c"].reference_nrmse
    assert found.extent[("row", "column")[axis]] == ("37", "21")[axis]


@pytest.mark.slow
def test_a_lost_partial_is_laid_to_its_core():
    diagnoser, inputs = matmul_call()
    partials = np.array(intermediates(MATMUL, inputs, tiling=TILING)["partials"])
    partials[1, 32:, 16:] = 0
    dump = intermediates(MATMUL, inputs, given={"partials": partials}, tiling=TILING)
    found = diagnoser.diagnose(dump)
    (item,) = (i for i in diagnoser.guide.plan.items if (i.mi, i.ni, i.k_index) == (2, 1, 1))
    assert (found.stage, found.extent["tile"], found.extent["core"]) == (
        "partials",
        "5",
        str(item.core),
    )
    assert "Assumed tiling: cores=4 base_m=16" in str(found)
    assert diagnoser.diagnose(dump["c"]).extent["row"] == "32-47"


def test_overflow_and_saturation_are_both_right():
    inputs = operands(PRODUCT)
    inputs["a"][3] = 60000
    diagnoser, _ = matmul_call(inputs)
    c = right(diagnoser)
    assert np.isinf(c).any()
    assert diagnoser.diagnose(np.nan_to_num(c)).verdict == "rounding"
    assert diagnoser.diagnose(np.where(np.isinf(c), -c, c)).extent["row"] == "3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "inputs"),
    [
        (BARE_MATMUL, operands(streamk_jax.Problem(48, 32, 96, "bfloat16"))),
        (BARE_MATMUL, operands(streamk_jax.Problem(48, 32, 96, "float16"))),
        (
            dataclasses.replace(SOFTMAX, faults={}),
            logits(softmax_jax.Problem((4, 64), 1, "bfloat16")),
        ),
    ],
)
def test_files_that_are_all_given_the_other_type_are_named(kernel, inputs):
    def misread(x):
        other = {"float16": ml_dtypes.bfloat16, "bfloat16": np.float16}
        name = np.asarray(x).dtype.name
        return np.asarray(x).view(other[name]) if name in other else x

    diagnoser = Diagnoser(kernel, {name: misread(x) for name, x in inputs.items()})
    dump = misread(kernel.reference(**inputs))
    assert diagnoser.diagnose(dump).fault == "all_types_misread"
    assert diagnoser.diagnose(dump[::-1]).fault is None


@pytest.mark.parametrize(
    ("fault", "misread"),
    [
        ("dump_type_misread", lambda c: c.view(ml_dtypes.bfloat16)),
        ("dump_type_misread", lambda c: c.astype(ml_dtypes.bfloat16).view(np.float16)),
        ("dump_in_nz", lambda c: c.reshape(48, 2, 16).swapaxes(0, 1).reshape(48, 32)),
        ("dump_transposed", lambda c: c.T.reshape(48, 32)),
    ],
)
def test_a_misread_dump_is_named(fault, misread):
    diagnoser, _ = matmul_call()
    found = diagnoser.diagnose(misread(right(diagnoser)))
    assert (found.verdict, found.fault) == ("bug", fault)


def test_the_error_map_has_the_tiles_borders(tmp_path):
    diagnoser, _ = matmul_call()
    c = right(diagnoser)
    c[16:32, :16] = 0
    found = diagnoser.diagnose(c)
    axes = draw(found._shown, "").axes[0]
    assert sorted(max(*line.get_xdata(), *line.get_ydata()) for line in axes.lines) == [16, 16, 32]
    assert np.array_equal(axes.images[0].get_array() > 10, c == 0)
    found.save_plot(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_the_error_map_is_labelled_in_the_kernels_words():
    diagnoser, _ = softmax_call()
    axes = draw(diagnoser.diagnose(right(diagnoser))._shown, "").axes[0]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["a1 0", "a1 1"]
    assert axes.get_xlabel() == "r within each a1; a line where the a1 or bin or tile changes"


def test_a_kernel_without_a_guide_or_faults():
    kernel, inputs = rmsnorm.KERNEL, rmsnorm.normal_rows()
    y = np.float16(kernel.definition(**inputs))
    assert diagnose(kernel, inputs, y).verdict == "rounding"
    y[41, 640:704] *= np.float16(1.002)
    found = diagnose(kernel, inputs, y)
    assert (found.verdict, found.extent["row"], found.fault) == ("bug", "41", None)


def test_a_less_precise_kernel_is_told_from_a_broken_one():
    diagnoser, inputs = softmax_call()
    for name, less_precise in (("truncating_cast", True), ("last_bin_dropped", False)):
        found = diagnoser.diagnose(SOFTMAX.faults[name].outputs(inputs))
        assert (found.verdict, found.less_precise) == ("bug", less_precise)
    diagnoser, _ = float32_softmax(LOGITS)
    e = np.float32(np.float16(np.exp(LOGITS)))
    found = diagnoser.diagnose(e / e.sum(1, keepdims=True))
    assert (found.verdict, found.less_precise, found.fault) == ("bug", True, None)
    assert not diagnoser.diagnose(right(diagnoser) * np.float32(1 + 2**-12)).less_precise


@pytest.mark.parametrize("rounded", [False, True])
def test_a_kernels_integers_may_be_off_by_one_now_and_then(rounded):
    def definition(x):
        return np.rint(np.float64(x) / 0.05) if rounded else np.float64(x) / 0.05

    def reference(x, tiling=None, arithmetic=EXACT):
        return np.rint(x / np.float32(0.05)).astype(np.int8)

    forms = {"definition": definition, "reference": reference, "problem_of": dict}
    x = np.random.default_rng(0).uniform(-6, 6, (100, 500)).astype(np.float32)
    x[3, 4] = x[50, 60] = 0.125
    diagnoser, q = Diagnoser(dataclasses.replace(rmsnorm.KERNEL, **forms), {"x": x}), reference(x)
    q[3, 4] = q[50, 60] = 3
    found = diagnoser.diagnose(q)
    assert (found.verdict, found.findings["y"].differing) == ("rounding", 2)
    assert diagnoser.diagnose(np.int8(x / 0.05)).fault == "wrong_rounding_mode"
    assert diagnoser.diagnose(reference(x * np.float32(1.01))).fault == "wrong_scale"
    q[7, 8] += 2
    assert diagnoser.diagnose(q).extent == {"row": "7", "column": "8"}


def test_bit_equal_is_meant_under_the_given_arithmetic():
    inputs, coarse = logits(COLUMNS), Arithmetic(exp="ulp_up", div="reciprocal", mmad="serial")
    y = SOFTMAX.reference(**inputs, arithmetic=coarse)
    assert diagnose(SOFTMAX, inputs, y, arithmetic=coarse).verdict == "bit-equal"
    assert softmax_call()[0].diagnose(y).verdict == "rounding"


def test_empty_results_are_bit_equal():
    x = np.zeros((0, 5), np.float32)
    assert diagnose(SOFTMAX, {"x": x}, x).verdict == "bit-equal"


Y = np.zeros(COLUMNS.shape, np.float16)


@pytest.mark.parametrize(
    ("observed", "options", "error", "message"),
    [
        ({"out": Y}, {}, ValueError, "must hold some of max, .*y; got out"),
        (Y.swapaxes(1, 2), {}, ValueError, r"must have shape \(2, 700, 40\).*transposed"),
        (Y[0], {}, ValueError, r"got \(700, 40\); to give only a part, mask the rest"),
        (Y.view(np.uint16), {}, TypeError, r"must hold floats.*\.view\('float16'\)"),
        ((Y, Y), {}, ValueError, "got 2 results"),
        (np.ma.array(Y, mask=True), {}, ValueError, "nothing to judge"),
        (Y, {"resolution": {"sum": 1e-6}}, ValueError, "resolution must give"),
        (Y, {"arithmetic": FLOAT32}, TypeError, "arithmetic must be a chip's"),
        (np.broadcast_to(Y[0, 0, 0], 2**28), {}, ValueError, "at most 134,217,728 values"),
    ],
)
def test_bad_input(observed, options, error, message):
    with pytest.raises(error, match=message):
        diagnose(SOFTMAX, softmax_call()[1], observed, **options)
