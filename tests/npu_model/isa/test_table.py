"""Every row of the instruction table is complete, and means something for every type it takes."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_model.sim
from npu_model import EXACT, get_chip
from npu_model.chips import chip_names
from npu_model.isa import instruction as parts
from npu_model.isa.table import ROWS
from npu_model.isa.types import BLOCK_BYTES, DTYPES, FAMILIES, MEMORIES, PIPES, unsigned
from npu_model.sim.execute.steps import MAX_NUMBERS, NARROW

CHIPS = {chip.family: chip for chip in map(get_chip, chip_names())}
each_row = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


def operand_types(row, signature):
    bound = dict(zip("TU", signature, strict=False))
    return [bound.get(p.type) or np.dtype(p.type.split()[0]) for p in row.parameters]


@each_row
def test_a_row_is_well_formed(row):
    assert re.fullmatch(r"[a-z][a-z0-9_]*", row.name)
    assert row.pipe in (None, *PIPES)
    assert row.flow in parts.FLOWS
    assert row.signal in (None, "set", "wait")
    assert len(row.numbers) <= MAX_NUMBERS
    assert (row.meaning is not None) == bool(row.parameters)
    assert all(len(values) > 0 for values in row.attributes.values())


@each_row
def test_its_operands_are_described(row):
    assert len({p.name for p in row.parameters}) == len(row.parameters)
    assert not row.parameters or row.parameters[0].role != parts.READ
    for p in row.parameters:
        assert (p.role in parts.ROLES, p.overlap in parts.OVERLAPS) == (True, True)
        assert set() < set(p.memories) <= set(MEMORIES)
        assert p.type in ("T", "U") or {np.dtype(name) for name in p.type.split()} <= set(DTYPES)
        assert p.alignment in (None, parts.ELEMENT) or p.alignment.bit_count() == 1
        assert not (p.indirect and p.role != parts.READ)


@each_row
def test_its_types_fill_its_variables_on_chips_that_exist(row):
    variables = {p.type for p in row.parameters} & {"T", "U"}
    assert set() < row.signatures.keys() <= set(FAMILIES)
    for signatures in row.signatures.values():
        assert len(set(signatures)) == len(signatures)
        for signature in signatures:
            assert len(signature) == len(variables)
            assert set(signature) <= set(DTYPES)
            assert row.signature(operand_types(row, signature)) == signature


@each_row
def test_each_limit_leaves_room_and_is_stated_once_for_a_chip(row):
    stated = [(limit.field, family) for limit in row.limits for family in limit.chips]
    assert len(set(stated)) == len(stated)
    for limit in row.limits:
        assert set() < set(limit.chips) <= set(FAMILIES)
        assert limit.most is None or limit.least <= limit.most
        assert limit.allows(-(-limit.least // limit.step) * limit.step)


@each_row
def test_every_chip_that_has_it_has_the_constants_of_its_cost(row):
    for family, signatures in row.signatures.items():
        match row.cost:
            case parts.VectorCost(name):
                needed = [f"{name}_{kind}_cycles" for kind in ("16", "32", "latency")]
            case parts.CubeCost(step):
                modes = {name: values[0] for name, values in row.attributes.items()}
                needed = [step(operand_types(row, each)[1], modes) for each in signatures]
            case parts.CopyCost(request):
                needed = [request]
            case parts.FixedCost(issue, busy):
                needed = list(filter(None, (issue, busy)))
            case cost:
                assert cost == parts.AccessCost()
                needed = ["scalar_ub_cycles"]
        assert [name for name in needed if name not in CHIPS[family]] == []


def results_of(row, types):
    shapes = [(NARROW,)] * len(types)
    if row.flow == parts.MATRIX:
        depth = BLOCK_BYTES // types[1].itemsize
        shapes = [(16, 16), (16, depth), (depth, 16)]
    lanes = np.arange(NARROW, dtype=np.int32)
    modes = {name: values[0] for name, values in row.attributes.items()}
    numbers = dict.fromkeys(row.numbers, np.int32(1))

    def compute():
        arrays = [jax.numpy.zeros(shape, dtype) for shape, dtype in zip(shapes, types, strict=True)]
        x = parts.Context(EXACT, types[0], modes, numbers, [lanes >= 0] * len(types), lanes)
        sources = [
            functools.partial(jax.numpy.take, array) if p.indirect else array
            for p, array in zip(row.parameters, arrays, strict=True)
            if p.role != parts.WRITE or row.flow == parts.MATRIX
        ]
        return row.meaning(x, *sources)

    with jax.enable_x64(any(dtype.itemsize == 8 for dtype in types)):
        return jax.eval_shape(compute)


@pytest.mark.parametrize("row", [r for r in ROWS.values() if r.meaning], ids=lambda row: row.name)
def test_its_meaning_gives_a_result_for_each_written_operand(row):
    written = sum(p.role != parts.READ for p in row.parameters)
    for signature in {each for listed in row.signatures.values() for each in listed}:
        types = [
            unsigned(dtype) if row.keeps_bits and p.type == "T" else dtype
            for p, dtype in zip(row.parameters, operand_types(row, signature), strict=True)
        ]
        results = results_of(row, types)
        results = results if written > 1 else [results]
        assert len(results) == written
        for result in results:
            values = result.values if isinstance(result, parts.Partial) else result
            assert values.ndim == (2 if row.flow == parts.MATRIX else 1)


def test_the_simulator_names_no_instruction():
    pattern = rf"\b({'|'.join(ROWS)})\b|instruction(\.name)? (is|in|==|!=) "
    for path in Path(npu_model.sim.__file__).parent.rglob("*.py"):
        code = re.sub(r'(?s)""".*?"""|"[^"\n]*"|#[^\n]*', "", path.read_text())
        assert re.findall(pattern, code) == [], path.name
