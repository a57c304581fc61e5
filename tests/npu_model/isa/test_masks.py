"""Masks that are set outside a call, and counter mode."""

import numpy as np
import pytest

from tests.npu_model.isa.lanewise import assert_same, findings, places, program_of, run, words


def filled(record, family="A2"):
    """The elements to which `record` adds 1."""
    return np.flatnonzero(run(family, record, x=np.zeros(512, np.float32))).tolist()


@pytest.mark.parametrize(
    ("mask", "lanes"),
    [
        (5, range(5)),
        (words([1, 8, 63]), [1, 8, 63]),
        (128, range(64)),
        (words([3, 70]), [3]),
        (0, []),
    ],
)
def test_a_call_reads_its_own_lanes_of_the_mask(mask, lanes):
    def record(b, x):
        b.set_vector_mask(mask)
        b.adds(x, x, 1.0, None, repeats=2)
        b.reset_mask()

    assert filled(record) == [*lanes, *(64 + lane for lane in lanes)]


def test_a_calls_own_mask_replaces_the_one_that_was_set():
    def record(b, x):
        b.set_vector_mask(9)
        b.adds(x, x, 1.0, 2, repeats=1)
        b.adds(x[64], x[64], 1.0, None, repeats=1)
        b.reset_mask()
        b.adds(x[128], x[128], 1.0, None, repeats=1)
        b.reset_mask()

    assert filled(record) == [0, 1, 64, 65, *range(128, 192)]


@pytest.mark.parametrize("own", [False, True])
def test_in_counter_mode_the_mask_is_the_count_and_strides_hold(own):
    def record(b, x):
        b.set_mask_count()
        b.set_vector_mask(7 if own else 130)
        b.adds(x, x, 1.0, [130, 0] if own else None, repeats=1, repeat_strides=[16, 16])
        b.set_mask_norm()
        b.reset_mask()

    assert filled(record) == places("float32", range(64), 3, 1, 16)[:130].tolist()


def test_the_count_form_ends_counter_mode():
    def record(b, x):
        b.set_mask_count()
        b.set_vector_mask(3)
        b.adds(x, x, 1.0, None)
        b.adds(x[8], x[8], 1.0, 1)
        b.adds(x[64], x[64], 1.0, 2, repeats=2)

    assert filled(record) == [0, 1, 2, 8, 64, 65, 128, 129]
    assert "set_mask_norm" not in program_of("A2", record, x=np.zeros(512, np.float32)).counts()


def test_a_mask_may_depend_on_a_loop():
    def record(b, x):
        for i in b.repeat(3):
            b.set_vector_mask(i + 1)
            b.adds(x[64 * i], x[64 * i], 1.0, None, repeats=1)
            b.reset_mask()

    assert filled(record) == [0, 64, 65, 128, 129, 130]


def test_a_loop_sees_the_mask_of_the_iteration_before():
    def record(b, x):
        b.set_vector_mask(1)
        for i in b.repeat(3):
            b.adds(x[64 * i], x[64 * i], 1.0, None, repeats=1)
            b.set_vector_mask(2)
        b.reset_mask()

    assert filled(record) == [0, 64, 65, 128, 129]


def test_copy_in_counter_mode_keeps_its_repeats():
    def record(b, d, a):
        b.set_mask_count()
        b.copy(d, a, 100, repeats=2, repeat_strides=[13, 20])
        b.set_mask_norm()

    a, result = np.arange(512, dtype=np.float32), np.zeros(512, np.float32)
    result[:100], result[104:204] = a[:100], a[160:260]
    assert_same(run("A2", record, d=0 * a, a=a), result)


def after_an_own_mask(b, x):
    b.abs(x, x, 3, repeats=1)
    b.abs(x, x, None, repeats=1)


def after_its_loop(b, x):
    for i in b.repeat(3):
        b.set_vector_mask(i)
    b.abs(x, x, None, repeats=1)


def bits_as_a_count(b, x):
    b.set_mask_count()
    b.abs(x, x, [1, 1], repeats=1)


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (after_an_own_mask, "not known here"),
        (after_its_loop, "not known here"),
        (bits_as_a_count, "a count of elements"),
        (lambda b, x: b.adds(x, x, 1.0, None), "only in counter mode"),
        (lambda b, x: b.set_vector_mask([1, 2, 3]), "two 64-bit words"),
        (lambda b, x: b.set_vector_mask([2**64, 0]), "each word"),
    ],
)
def test_what_cannot_be_known_is_refused(record, said):
    assert said in findings("A2", record, "float32")


@pytest.mark.parametrize(
    ("record", "fix"),
    [
        (lambda b, x: b.set_mask_count(), "set_mask_norm"),
        (lambda b, x: b.set_vector_mask(3), "reset_mask"),
    ],
)
def test_a_setting_left_at_the_end_is_found(record, fix):
    assert fix in findings("A2", record, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_mask_that_was_set_has_at_most_128_lanes(dtype):
    def with_mask(mask):
        def record(b, x):
            b.set_vector_mask(mask)
            b.abs(x, x, None, repeats=1)
            b.reset_mask()

        return findings("A2", record, dtype)

    assert with_mask(128) == ""
    assert "got 129" in with_mask(129)
