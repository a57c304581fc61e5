"""`diagnose` on plain functions. Each dump is made with NumPy."""

import functools
import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from npu_model import diagnose, emulate
from npu_model.diagnosis.error_map import draw
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.reports import SCREEN_COLUMNS, columns_of


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def centred(x):
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    return (wide - mean).astype(x.dtype)


X = normal(2, 3, 8, 200, dtype=np.float16) + np.float16(1)
WIDE = np.float32(X)
MEAN = np.cumsum(WIDE, -1)[..., -1:] * np.float32(1 / 200)


@functools.cache
def centring():
    return Diagnoser(centred, {"x": X})


def test_another_order_and_another_output_type_are_right():
    for y in (np.float16(WIDE - MEAN), WIDE - MEAN, (WIDE - MEAN).astype(ml_dtypes.bfloat16)):
        found = centring().diagnose(y)
        assert (found.verdict != "bug", found.less_precise) == (True, False)
    assert centring().diagnose({"y": emulate(centred)(X)}).verdict == "bit-equal"


def test_a_wrong_row_is_placed_by_every_axis():
    y = np.float16(WIDE - MEAN)
    y[1, 2, 5] = WIDE[1, 2, 5] - MEAN[1, 2, 4]
    found = centring().diagnose(y)
    assert (found.verdict, found.less_precise, found.fault) == ("bug", False, None)
    assert found.place["index"] == (1, 2, 5, 0)
    assert found.extent == {"axis0": "1", "axis1": "2", "row": "5", "column": "0-199"}
    assert json.loads(json.dumps(found.to_dict()))["less_precise"] is False
    axes = draw(found._shown, "").axes[0]
    assert axes.get_xticklabels()[-1].get_text() == "axis0 1\naxis1 2"
    rows, columns = np.nonzero(axes.images[0].get_array() > 10)
    assert (set(rows), columns.min() / axes.images[0].get_array().shape[1]) == ({5}, 5 / 6)


def test_the_report_leads_with_the_verdict_and_shows_one_standard():
    found = centring().diagnose(np.zeros_like(X))
    assert str(found).startswith("Bug: out first goes wrong at [0, 0, 0, 0]")
    assert ("mixed" in str(found), "cosine" in str(found)) == (True, False)
    assert "cosine" in str(found.with_all_standards())
    assert found.standards["out"]["cosine"].passed is False
    assert columns_of(str(found.with_all_standards())) <= SCREEN_COLUMNS


def test_truncation_is_less_precise_and_a_factor_of_its_size_is_not():
    near = np.float16(WIDE - MEAN)
    cut = (near.view(np.uint16) - (abs(near) > abs(WIDE - MEAN))).view(np.float16)
    found = centring().diagnose(cut)
    assert (found.verdict, found.less_precise, found.fault) == ("bug", True, "truncating_cast")
    assert "not broken" in found.summary.splitlines()[0]
    found = centring().diagnose(np.float16((WIDE - MEAN) * (1 - 2**-11)))
    assert (found.verdict, found.less_precise) == ("bug", False)
    assert "times 1 - 0.0004" in found.notes[0]
    cut[0, 0, 0, :16] = 0
    assert not centring().diagnose(cut).less_precise


def test_a_16_bit_intermediate_is_named_with_its_line():
    found = centring().diagnose(WIDE - np.float16(MEAN))
    assert (found.less_precise, found.fault or found.resembles) == (True, "narrow_intermediate")
    line = centred.__code__.co_firstlineno + 2
    assert (
        found.explanation == f"the result of div at test_functions.py:{line} is rounded to float16"
    )


@pytest.mark.slow
def test_16_bit_probabilities_are_harmless_only_in_a_16_bit_output():
    def attention(q, k, v, dtype):
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        return (jax.nn.softmax(q @ k.T / 8) @ v).astype(dtype)

    inputs = {name: normal(96, 64, dtype=np.float16, seed=at) for at, name in enumerate("qkv")}
    q, k, v = map(np.float32, inputs.values())
    e = np.exp(q @ k.T / 8 - (q @ k.T / 8).max(1, keepdims=True))
    y = np.float32(np.float16(e)) @ v / e.sum(1, keepdims=True)
    for dtype, verdict in (("float16", "rounding"), ("float32", "bug")):
        found = diagnose(attention, inputs | {"dtype": dtype}, y.astype(dtype))
        assert (found.verdict, found.less_precise) == (verdict, True)
        assert (found.findings["out"].score > 1) == (verdict == "bug")


def test_masked_values_are_not_judged():
    y = np.ma.array(np.float16(WIDE - MEAN), mask=np.indices(X.shape)[3] >= 64)
    y.data[..., 64:] = np.nan
    assert centring().diagnose(y).verdict != "bug"
    y[1, 0, 0, 3] = np.nan
    assert centring().diagnose(y).place["index"] == (1, 0, 0, 3)


@pytest.mark.parametrize(
    "rank", [0, 6, *(pytest.param(rank, marks=pytest.mark.slow) for rank in range(1, 6))]
)
def test_places_and_plots_for_any_rank(rank):
    x = normal(*(2, 3, 1, 4, 2, 5)[:rank])
    y, index = np.array(-x), (1, 2, 0, 1, 0, 3)[:rank]
    y[index] += 1
    found = diagnose(lambda x: -x, {"x": x}, y)
    words = [*(f"axis{axis}" for axis in range(rank - 2)), "row", "column"]
    words = {0: [], 1: ["column"]}.get(rank, words)
    assert found.place == {"array": "out", "index": index, **dict(zip(words, index, strict=True))}
    assert found.summary.startswith("Bug: out")
    picture = draw(found._shown, "").axes[0].images[0].get_array()
    *blocks, rows, columns = 1, 1, *x.shape
    *block, row, column = 0, 0, *index
    start = np.ravel_multi_index(block, blocks) * columns if blocks else 0
    assert (len(picture), np.argwhere(picture > 10).tolist()) == (rows, [[row, start + column]])


def quantise(x, scale):
    return jnp.clip(jnp.round(x / scale), -127, 127).astype(jnp.int8)


@functools.cache
def quantisation():
    x, scale = normal(40, 500), 0.02
    return Diagnoser(quantise, {"x": x, "scale": scale}), x / np.float32(scale)


def as_int8(q, low=-127, high=127):
    return np.clip(q, low, high).astype(np.int8)


@pytest.mark.slow
def test_a_few_integers_off_by_one_are_rounding_only_next_to_a_tie():
    x = normal(1000, 500)
    x[3, 4], x[900, 60] = 20.5 * 0.02, -101.5 * 0.02
    diagnoser = Diagnoser(quantise, {"x": x, "scale": 0.02})
    q = as_int8(np.rint(x / np.float32(0.02)))
    q[3, 4], q[900, 60] = 41 - q[3, 4], -203 - int(q[900, 60])
    found = diagnoser.diagnose(q)
    assert (found.verdict, found.findings["out"].differing) == ("rounding", 2)
    assert found.findings["out"].score < 1
    q[500, 7] += 1
    assert diagnoser.diagnose(q).extent == {"row": "500", "column": "7"}


@pytest.mark.parametrize(
    ("kernel", "fault", "words"),
    [
        (lambda q: as_int8(np.trunc(q)), "wrong_rounding_mode", "towards zero"),
        (lambda q: as_int8(np.floor(q)), "wrong_rounding_mode", "down"),
        (lambda q: as_int8(np.rint(q * 128 / 127)), "wrong_scale", "times 1.008"),
        (lambda q: as_int8(np.rint(q * 0.63)), "wrong_scale", "times 0.63"),
        (lambda q: as_int8(np.rint(q * np.linspace(1, 2, 40)[:, None])), "wrong_scale", "each row"),
        (lambda q: as_int8(np.rint(q) + 3), "wrong_offset", "+3"),
        (lambda q: as_int8(np.rint(q), -128), "wrong_saturation", "-128 and 127"),
        (lambda q: as_int8(np.rint(q), -100, 100), "wrong_saturation", "-100 and 100"),
        (lambda q: np.rint(q).astype(np.int32).astype(np.int8), "wrong_saturation", "wrap"),
        (lambda q: as_int8(np.rint(np.float16(q))), "narrow_intermediate", "div at"),
    ],
)
def test_a_wrong_quantisation_is_named(kernel, fault, words):
    diagnoser, q = quantisation()
    found = diagnoser.diagnose(kernel(q))
    assert (found.verdict, found.fault, words in found.explanation) == ("bug", fault, True)
    assert found.less_precise == (fault in ("wrong_rounding_mode", "narrow_intermediate"))
    assert found.findings["out"].score < 300


def test_a_tile_that_is_off_by_one_is_broken():
    diagnoser, q = quantisation()
    y = as_int8(np.rint(q))
    y[8:16, :64] = as_int8(np.floor(q[8:16, :64]))
    found = diagnoser.diagnose(y)
    assert (found.verdict, found.fault, found.less_precise) == ("bug", None, False)
    assert found.extent["row"] == "8-15"


@pytest.mark.slow
def test_exact_ties_show_the_rounding_mode():
    x = normal(20, 500, dtype=np.float16)
    q = np.float32(x) * 32
    found = diagnose(quantise, {"x": x, "scale": 2.0**-5}, as_int8(np.trunc(q + np.sign(q) / 2)))
    assert (found.fault, "ties away from zero" in found.explanation) == (
        "wrong_rounding_mode",
        True,
    )


@pytest.mark.slow
def test_equal_keys_of_a_top_k_may_come_in_any_order_but_only_once():
    x = np.rint(normal(30, 64) * 4)
    diagnoser = Diagnoser(lambda x, k: jax.lax.top_k(x, k), {"x": x, "k": 5})
    indices = np.argsort(x, kind="stable")[:, :-6:-1]
    values = np.take_along_axis(x, indices, 1)
    assert diagnoser.diagnose([values, indices]).verdict == "rounding"
    first = np.argmax(x[:, None] == values[..., None], axis=2)
    assert diagnoser.diagnose((values, first)).place["array"] == "out1"
    assert diagnoser.diagnose({"out0": values}).notes == ("Not in the dump, so not judged: out1.",)


@pytest.mark.slow
def test_infinite_masks_and_rows_with_nothing_left():
    def masked(x, keep):
        return {"log_p": jax.nn.log_softmax(jnp.where(keep, x, -jnp.inf))}

    x, keep = normal(16, 64), np.tri(16, 64, -1, bool)
    diagnoser = Diagnoser(masked, {"x": x, "keep": keep})
    with np.errstate(all="ignore"):
        y = np.log(np.exp(x) * keep / (np.exp(x) * keep).sum(1, keepdims=True))
    assert diagnoser.diagnose(y).verdict == "rounding"
    y[3, 3] = -20
    assert diagnoser.diagnose(y).place["index"] == (3, 3)


@pytest.mark.slow
def test_a_running_sum_of_equal_terms_is_right_and_counts_are_exact():
    def sums(x, keep):
        return x.sum(1), jnp.cumsum(keep.astype(jnp.float32), 1).astype(jnp.int32)

    x, keep = np.full((4, 20000), 0.1, np.float32), normal(4, 100) > 0
    diagnoser, counts = Diagnoser(sums, {"x": x, "keep": keep}), np.cumsum(keep, 1)
    total = np.cumsum(x, 1)[:, -1]
    assert abs(total[0] / 2000 - 1) > 1e-4
    assert diagnoser.diagnose((total, counts)).verdict == "rounding"
    counts[2, 99] -= 1
    assert diagnoser.diagnose((total, counts)).place["index"] == (2, 99)


@pytest.mark.slow
def test_loops_pytrees_and_8_bit_floats():
    def recurrence(p, x):
        _, y = jax.lax.scan(lambda h, x: (p["a"] * h + x,) * 2, x[0] * 0, x)
        halved = jax.lax.while_loop(lambda v: v > 1e-3, lambda v: v / 2, p["a"][0])
        return y.astype(jnp.float8_e4m3fn), halved

    x, a = normal(50, 64), np.full(64, 0.9, np.float32)
    y = (np.tril(0.9 ** np.subtract.outer(*[np.arange(50.0)] * 2)) @ x).astype(
        ml_dtypes.float8_e4m3fn
    )
    diagnoser = Diagnoser(recurrence, {"p": {"a": a}, "x": x})
    assert diagnoser.diagnose((y, a[0] / 1024)).verdict != "bug"
    y.view(np.uint8)[20, 5] += 1
    assert diagnoser.diagnose((y, a[0] / 1024)).extent == {"row": "20", "column": "5"}


def test_a_function_that_jax_cannot_trace_is_refused():
    with pytest.raises(TypeError, match=r"written with jax\.numpy"):
        diagnose(lambda x: np.exp(x), {"x": X}, X)
