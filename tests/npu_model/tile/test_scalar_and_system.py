"""The scalar unit's calls, and those that ask about the core or act on its state."""

import operator

import numpy as np
import pytest

from npu_model import check, estimate, execute
from npu_model.isa.types import INTEGERS
from npu_model.isa.vector import EXP
from npu_model.tile import Builder


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(t, marks=[pytest.mark.slow] * (t.name not in ("int8", "int64")))
        for t in INTEGERS
    ],
    ids=str,
)
def test_integer_scalars_keep_their_type_and_wrap(dtype):
    x = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min, 3], dtype)
    b = Builder("910B3")
    source, y = b.input("x", 3, dtype), b.output("y", 4, dtype)
    with b.vector_core(0):
        most, least, three = (b.get_value(source, i) for i in range(3))
        for i, value in enumerate((most, most + three, least - 1, most * three)):
            b.set_value(y, i, value)
    expected = np.concatenate([x[:1], x[:1] + x[2:], x[1:2] - 1, x[:1] * x[2:]])
    assert np.asarray(execute(b.finish(), {"x": x})["y"]).tolist() == expected.tolist()


def test_a_scalar_converts_as_cpp_does():
    b = Builder("310P3")
    x, y, z = b.input("x", 2, "float32"), b.output("y", 2, "int32"), b.output("z", 1, "float32")
    for i in range(2):
        b.set_value(y, i, whole := b.get_value(x, i).astype("int32"))
    b.set_value(z, 0, whole.astype("float32") / 4)
    results = execute(b.finish(), {"x": np.array([2.9, -2.9])})
    assert (results["y"].tolist(), results["z"].tolist()) == ([2, -2], [-0.5])


@pytest.mark.parametrize("use", [operator.eq, operator.ne, operator.lt, operator.ge, max])
def test_a_scalar_cannot_be_compared(use):
    b = Builder("910B3")
    value = b.get_value(b.input("x", 1, "float32"))
    for pair in ((value, 0), (0.0, value), (value, value)):
        with pytest.raises(TypeError, match="cannot branch on data"):
            use(*pair)


def test_an_input_that_does_not_fit_its_integer_type_is_refused():
    b = Builder("910B3")
    b.input("x", 2, "int8")
    with pytest.raises(ValueError, match="x must fit int8; got the value 200"):
        execute(b.finish(), {"x": np.array([1, 200])})


def test_a_core_knows_its_place_in_the_launch():
    b, seen = Builder("910B3"), []
    for _ in b.blocks(3):
        seen.append((b.get_block_idx(), b.get_block_num(), b.get_sub_block_num()))
    assert seen == [(0, 3, 1), (1, 3, 1), (2, 3, 1)]
    for block in b.blocks(2, "cube"):
        with b.own_vector_core(1):
            place = b.get_block_idx(), b.get_sub_block_idx(), b.get_sub_block_num()
            assert place == (2 * block + 1, 1, 2)
    assert b.get_data_block_size_in_bytes() == 32
    assert b.get_t_pipe_ptr().get_sys_work_space_ptr().buffer is b.get_sys_work_space_ptr().buffer


@pytest.mark.parametrize(
    ("chip", "write", "message"),
    [
        ("910B3", lambda b: b.get_block_num(), "only inside"),
        ("910B3", lambda b: b.call(b.get_block_idx), "pass it the block's index"),
        ("910B3", lambda b: list(b.blocks(41)), "count must be from 1 to 40"),
        ("310P3", lambda b: b.get_sub_block_idx(), "cores are not split"),
        ("910B3", lambda b: b.i_cache_pre_load(8), "from 0 to 7; got 8"),
        ("910B3", lambda b: b.set_flag("V", "MTE3", 8), "event_id must be from 0 to 7"),
        ("910B3", lambda b: b.cross_core_set_flag(16, mode=2, pipe="V"), "from 0 to 15"),
        ("950PR", lambda b: b.cross_core_set_flag(0, mode=2, pipe="S"), "pipe must be one of"),
        ("910B3", lambda b: b.set_fmatrix(), "convolution loads are not modelled"),
        ("910B3", lambda b: b.get_hccl_context(), "collectives are not modelled"),
        ("910B3", lambda b: b.datacopy(), "did you mean data_copy"),
    ],
)
def test_what_is_not_allowed_is_named(chip, write, message):
    b = Builder(chip)
    with b.vector_core(0), pytest.raises((ValueError, AttributeError), match=message):
        write(b)


def test_the_values_at_each_limit_are_accepted():
    b = Builder("950PR")
    with b.vector_core(0):
        b.init_soc_state()
        b.i_cache_pre_load(7)
        b.flag("V", "MTE3", 5)
        b.cross_core_set_flag(0, mode=4, pipe="S")
    with b.cube_core(0):
        b.i_cache_pre_load(15)
        b.cross_core_wait_flag(0, mode=4)
    assert check(program := b.finish()) == []
    assert estimate(program).time_us > 0


def test_the_event_ids_that_the_library_keeps_are_a_warning():
    b = Builder("910B3")
    with b.vector_core(0):
        b.flag("V", "MTE3", 6)
    assert {(h.severity, h.kind) for h in check(b.finish())} == {("warning", "reserved")}


def test_a_dump_returns_each_iterations_values_and_costs_nothing():
    def doubling(dumped):
        b = Builder("910B3")
        u = b.buffer("u", 8, "float32")
        with b.vector_core(0):
            b.duplicate(u, 1.0, 8)
            for i in b.repeat(3):
                b.muls(u, u, 2.0, 8)
                if dumped:
                    b.dump_tensor(u, "steps", 2, row=i, rows=3)
        return b.finish()

    assert execute(doubling(True), {})["steps"].tolist() == [[2, 2], [4, 4], [8, 8]]
    assert check(doubling(True), auto_sync=True) == []
    assert estimate(doubling(True)).time_us == pytest.approx(estimate(doubling(False)).time_us)


@pytest.mark.parametrize("mixed", [False, True])
def test_only_a_mixed_meeting_orders_cube_cores_with_other_groups_vector_cores(mixed):
    b = Builder("910B3")
    rows, u = b.workspace("rows", (2, 8), "float32"), b.buffer("u", 8, "float32")
    l1 = b.buffer("l1", 8, "float32", memory="L1")
    for block in b.blocks(2, "cube"):
        for which in (0, 1):
            with b.own_vector_core(which):
                if which == 0:
                    b.data_copy(rows[8 * block], u, 8)
                b.sync_all(2 if mixed else 4, mixed=mixed)
        if mixed:
            b.sync_all(2, mixed=True)
        b.data_copy(l1, rows[8 * (1 - block)], 8)
    assert bool(check(b.finish())) != mixed


@pytest.mark.parametrize(
    ("turn_on", "turn_off", "severity"),
    [
        (lambda b: b.set_atomic_add("float32"), Builder.set_atomic_none, "error"),
        (Builder.set_mask_count, Builder.set_mask_norm, "error"),
        (lambda b: b.set_vector_mask(5), Builder.reset_mask, "warning"),
    ],
)
def test_a_mode_left_set_at_the_end_is_reported_for_the_core_that_left_it(
    turn_on, turn_off, severity
):
    def findings(last_step):
        b = Builder("910B3")
        for core in b.blocks(2):
            turn_on(b)
            (last_step if core else turn_off)(b)
        return [(h.kind, h.severity, h.calls[0].core) for h in check(b.finish())]

    assert findings(turn_off) == findings(Builder.init_soc_state) == []
    assert findings(lambda b: None) == [("left-set", severity, "vector core 1")]


@pytest.mark.parametrize(("free_bytes", "kinds"), [(8192, []), (8160, ["over-capacity"])])
def test_buffers_must_stay_out_of_the_ub_that_a_call_reserves(free_bytes, kinds, monkeypatch):
    monkeypatch.setitem(EXP.reserved_ub, "A2", 8192)
    b = Builder("910B3")
    u = b.buffer("u", (b.chip.ub_bytes - free_bytes) // 4, "float32")
    with b.vector_core(0):
        b.exp(u, u, 8)
    assert [hazard.kind for hazard in check(b.finish())] == kinds


def test_a_sub_blocks_index_is_below_their_number():
    b = Builder("910B3")
    assert {(b.get_sub_block_idx(), b.get_sub_block_num()) for _ in b.blocks(2)} == {(0, 1)}
    with b.vector_core(1):
        assert (b.get_sub_block_idx(), b.get_sub_block_num()) == (1, 2)


def test_a_dump_holds_30_kib():
    b = Builder("310P3")
    u = b.buffer("u", 8000, "float32")
    b.dump_tensor(u, "whole", 7680)
    with pytest.raises(ValueError, match="count must be from 0 to 7680"):
        b.dump_tensor(u, "too long", 7681)


@pytest.mark.parametrize(
    ("chip", "core", "memory", "write", "reason"),
    [
        ("910B3", "cube_core", "UB", Builder.get_value, "a cube core has no UB"),
        ("910B3", "core", "UB", Builder.get_value, ""),
        ("950PR", "vector_core", "L1", lambda b, t: b.dump_tensor(t, "d", 8), "core has no L1"),
        ("950PR", "cube_core", "L1", lambda b, t: b.dump_tensor(t, "d", 8), ""),
        ("910B3", "cube_core", "L1", lambda b, _: b.flag("M", "MTE3"), "between M and MTE3"),
        ("910B3", "cube_core", "L1", lambda b, _: b.flag("MTE1", "MTE3"), ""),
        ("310P3", "core", "UB", Builder.data_cache_clean_and_invalid, "in this form"),
        ("910B3", "vector_core", "UB", Builder.data_cache_clean_and_invalid, ""),
    ],
)
def test_what_a_cores_scalar_unit_and_flags_reach(chip, core, memory, write, reason):
    b = Builder(chip)
    with getattr(b, core)(0):
        write(b, b.buffer("t", 8, "float32", memory=memory))
    found = "".join(h.message for h in check(b.finish()) if h.kind == "unsupported")
    assert reason in found if reason else not found


@pytest.mark.parametrize(("chip", "pipe"), [("910B3", "S"), ("950PR", "MTE3")])
@pytest.mark.parametrize(
    ("second_id", "in_turn", "reported"), [(0, False, True), (0, True, False), (1, False, False)]
)
def test_an_id_changes_its_mode_only_after_its_wait(chip, pipe, second_id, in_turn, reported):
    b, flags = Builder(chip), ((0, 1), (second_id, 0))
    for _ in b.blocks(4):
        for together in [flags[:1], flags[1:]] * 2 if in_turn else [flags]:
            for flag_id, mode in together:
                b.cross_core_set_flag(flag_id, mode=mode, pipe="MTE3")
            for flag_id, mode in together:
                b.cross_core_wait_flag(flag_id, mode=mode, pipe=pipe, cores=4)
    assert {h.kind for h in check(b.finish())} == ({"doubled-flag"} if reported else set())


@pytest.mark.parametrize(("from_end", "severity"), [(8192 + 256, "warning"), (8192 + 224, "error")])
def test_reserved_ub_is_an_error_only_if_a_call_uses_it(from_end, severity, monkeypatch):
    monkeypatch.setitem(EXP.reserved_ub, "A2", 8192)
    b = Builder("910B3")
    u = b.buffer("all of UB", b.chip.ub_bytes // 4, "float32")[(b.chip.ub_bytes - from_end) // 4]
    b.exp(u, u, 64)
    assert [(h.kind, h.severity) for h in check(b.finish())] == [("over-capacity", severity)]
