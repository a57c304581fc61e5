import dataclasses
import random
import tomllib

import pytest

from npu_model.chips import Constant, catalog, chip_names, get_chip
from npu_model.chips.catalog import chip_text
from npu_model.chips.files import MAX_BYTES, load_chip, save_chip
from tests.datasets import data_path

HEAD = 'format_version = 1\nbase = "910B3"\n'


def with_constants(chip, *new):
    by_name = {constant.name: constant for constant in new}
    return dataclasses.replace(
        chip, constants=tuple(by_name.get(c.name, c) for c in chip.constants)
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chip.toml"


@pytest.fixture
def fitted():
    source = 'my "run"\\1\n\x7f 测 \U0001f600'
    return with_constants(get_chip("910B3"), Constant("launch_us", 1 / 3, "fitted", source))


@pytest.mark.parametrize("name", chip_names())
def test_a_shipped_chip_comes_back(name, path):
    save_chip(name, path)
    assert load_chip(path) == get_chip(name)


def test_the_constants_that_differ_stand_apart_with_their_basis_and_source(fitted, path):
    save_chip(fitted, path)
    assert load_chip(path) == fitted
    assert list(tomllib.loads(path.read_text(encoding="utf-8"))["constants"]) == ["launch_us"]


def test_changed_cube_cores_leave_the_saved_vector_cores_alone(path):
    chip = with_constants(get_chip("A3"), Constant("cube_cores", 4, "override", "a test"))
    save_chip(chip, path)
    assert load_chip(path) == chip


def test_a_file_keeps_its_meaning_when_the_shipped_chip_changes(fitted, path, monkeypatch):
    save_chip(fitted, path)
    later = with_constants(
        get_chip("910B3"), Constant("l2_gb_per_s", 4321.0, "fitted", "more rows")
    )
    added = Constant("new_cycles", 5, "assumed", "a later mechanism")
    later = dataclasses.replace(later, constants=(*later.constants, added))
    monkeypatch.setitem(catalog._catalog(), "910B3", later)
    assert load_chip(path).constants == (*fitted.constants, added)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_a_typed_file_needs_only_values(path, encoding, newline):
    text = 'format_version = 1\nbase = "a3"\n[constants]\nclock_mhz = 1650\ncube_cores = 4\n'
    path.write_text(text, encoding=encoding, newline=newline)
    chip = load_chip(path)
    assert (chip.name, chip.clock_mhz, chip.vector_cores, chip.ub_bytes) == ("A3", 1650, 8, 196608)


def test_a_line_added_to_the_constants_overrules_the_inherited_one(path):
    save_chip("910B3", path)
    path.write_text(path.read_text().replace("[constants]\n", "[constants]\nclock_mhz = 900\n"))
    assert load_chip(path).clock_mhz == 900


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "format_version is missing"),
        ("format_version = 1", "base is missing"),
        ("format_version = 2\nnew = 1", "format_version 2 .* upgrade"),
        ('format_version = "1"', "format_version must be a whole number"),
        ('format_version = 1\nbase = "H100"', "base must be one of 310P3.*got 'H100'"),
        (HEAD + "clock_mhz = 5", "unknown key 'clock_mhz' at the top"),
        (HEAD + "constants = 5", "constants must be a table"),
        (HEAD + "[constants", "not valid TOML"),
        (HEAD + "[inherited]\nbogus = 1", "no constant 'bogus'"),
        (HEAD + "x = " + "[" * 5000, "not valid TOML"),
        (HEAD + "#" * MAX_BYTES, "limit of 1 MiB"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_broken_file_is_named_with_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=f"chip.toml: .*{message}"):
        load_chip(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("clock_mz = 1", "no constant 'clock_mz'; did you mean clock_mhz"),
        ("name = 1", "no constant 'name'"),
        ("clock_mhz = -1", "clock_mhz must be finite and above 0"),
        ("clock_mhz = nan", "clock_mhz must be finite"),
        ("clock_mhz = 1.8e9", "clock_mhz must be from .* got 1.8e"),
        ("clock_mhz = 1" + "0" * 400, "clock_mhz must fit in 64 bits"),
        ('clock_mhz = "fast"', "clock_mhz must be a number"),
        ("cube_cores = 2.5", "cube_cores must be a whole number"),
        ("unified = true", "unified cannot be changed"),
        ('gm_to_ub_pipe = "DMA"', "gm_to_ub_pipe must be one of .*MTE2"),
        ('mmad = "any"', "mmad must be"),
        ("cross_core_modes = [9]", "each of cross_core_modes must be one of"),
        ("launch_us = { vaule = 1 }", "unknown key 'vaule' in launch_us"),
        ('launch_us = { basis = "doc" }', "value is missing in launch_us"),
        ('launch_us = { value = 1, basis = "guess" }', "basis of launch_us must be one of"),
        ("launch_us = { value = 1, source = 2 }", "source of launch_us must be text"),
    ],
    ids=lambda text: text[:25],
)
def test_a_bad_constant_is_named(path, line, message):
    path.write_text(f"{HEAD}[constants]\n{line}")
    with pytest.raises(ValueError, match=message):
        load_chip(path)


def test_a_chip_that_could_not_be_read_back_leaves_the_old_file(path):
    path.write_text("old")
    bad = with_constants(get_chip("A3"), Constant("launch_us", float("nan"), "fitted", ""))
    with pytest.raises(ValueError, match="launch_us must be finite"):
        save_chip(bad, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_missing_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"cannot read chip file .*chip\.toml"):
        load_chip(path)


def test_a_damaged_file_is_read_or_refused(fitted, path):
    save_chip(fitted, path)
    lines, rng, refused = path.read_bytes().splitlines(keepends=True)[:20], random.Random(0), 0
    for _ in range(200):
        data = bytearray(b"".join(lines))
        data[rng.randrange(len(data))] = rng.choice(b'0-9.e"[]{}=, \n\xff')
        path.write_bytes(data)
        try:
            assert load_chip(path).name == "910B3"
        except ValueError:
            refused += 1
    assert 20 < refused < 200


@pytest.mark.parametrize(
    ("name", "like", "cores", "mhz"),
    [
        ("Ascend910_9392", "A3", 24, 1850),
        ("ascend910_9362", "A3", 20, 1500),
        ("910B2C", "910B2", 24, 1800),
        ("Ascend310P5", "310P3", 8, 800),
        ("950PR_9579", "950PR", 28, 1650),
    ],
)
def test_a_part_number_is_a_chip_that_says_what_is_assumed(name, like, cores, mhz, tmp_path):
    chip = get_chip(name)
    assert (chip.family, chip.cube_cores, chip.clock_mhz) == (get_chip(like).family, cores, mhz)
    assert chip.vector_cores == cores * (1 if chip.unified else 2)
    assert f"modelled as the {like}" in chip_text(chip)
    save_chip(warm := get_chip(chip, l2_start="warm"), tmp_path / "part.toml")
    assert get_chip(tmp_path / "part.toml") == warm


def test_a_file_of_the_first_release_pays_for_its_launch_once():
    old = get_chip(data_path("released/chip.toml"))
    assert (old["library_per_core_us"], old["library_matmul_factor"]) == (0, 1)
    assert old["range_high_short"] == old["range_high"]
