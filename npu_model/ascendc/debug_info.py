"""From addresses in a program to their functions, files and lines."""

import bisect
import ctypes
import functools
import importlib
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# A function as C++ spells it, a file and a line, which is 0 if it is not known.
Place = tuple[str, str, int]


def places_of(program: Path, addresses: Sequence[int]) -> list[list[Place]]:
    """For each address its place, and those of the calls that it was inlined into."""
    if tool := shutil.which("addr2line") or shutil.which("llvm-addr2line"):
        return list(_by_addr2line(tool, program, addresses))
    # A machine with no compiler of its own has no binutils either.
    if not importlib.util.find_spec("elftools"):
        raise FileNotFoundError(
            "finding source lines needs addr2line; install binutils, or run "
            "pip install 'npu-model[ziglang]'"
        )
    functions, lines = _tables(program)
    places = []
    for address in addresses:
        file, line = _entry(lines, address, ("??", 0))
        places.append([(_demangled(_entry(functions, address, "")), file, line)])
    return places


def _by_addr2line(tool: str, program: Path, addresses: Sequence[int]) -> Iterator[list[Place]]:
    said = subprocess.run(
        [tool, "-aifCe", program],
        input="".join(f"{address % 2**64:#x}\n" for address in addresses),
        capture_output=True,
        errors="surrogateescape",
        encoding="utf-8",
        check=True,
    ).stdout
    for answer in re.split(r"(?m)^0x\w+\n", said)[1:]:
        places = re.findall(r"(.*)\n(.*):(\d+|\?).*\n", answer)
        yield [(function, file, int(line.strip("?") or 0)) for function, file, line in places]


_Ranges = list[tuple[int, int, Any]]  # in order: a start, a stop, and what lies between them


def _entry(ranges: _Ranges, address: int, default: Any) -> Any:
    place = bisect.bisect(ranges, address, key=lambda each: each[0]) - 1
    return ranges[place][2] if place >= 0 and address < ranges[place][1] else default


@functools.lru_cache(1)
def _tables(program: Path) -> tuple[_Ranges, _Ranges]:
    with program.open("rb") as file:
        elf = importlib.import_module("elftools.elf.elffile").ELFFile(file)
        functions = [
            (each["st_value"], each["st_value"] + each["st_size"], each.name)
            for each in elf.get_section_by_name(".symtab").iter_symbols()
            if each["st_info"]["type"] == "STT_FUNC"
        ]
        dwarf = elf.get_dwarf_info()
        units = (unit for unit in dwarf.iter_CUs() if _is_authors_unit(unit))
        lines = [each for unit in units for each in _lines(unit, dwarf.line_program_for_CU(unit))]
    return sorted(functions), sorted(lines)


def _is_authors_unit(unit: Any) -> bool:
    """zig links in its own libraries with their lines, which would take long to read."""
    name = unit.get_top_DIE().attributes.get("DW_AT_name")
    return name is not None and b"ziglang" not in name.value


def _lines(unit: Any, table: Any) -> Iterator[tuple[int, int, tuple[str, int]]]:
    folders, files = list(table["include_directory"]), list(table["file_entry"])
    if table["version"] < 5:  # It counts from 1.
        folders, files = [b"", *folders], [*files[:1], *files]
    root = getattr(unit.get_top_DIE().attributes.get("DW_AT_comp_dir"), "value", b"")
    names = [os.fsdecode(os.path.join(root, folders[each.dir_index], each.name)) for each in files]
    states = [entry.state for entry in table.get_entries() if entry.state]
    for state, following in itertools.pairwise(states):
        if not state.end_sequence and state.address < following.address:
            yield state.address, following.address, (names[state.file], state.line)


def _demangled(name: str) -> str:
    # jaxlib needs this library too, so it is there.
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    plain: bytes | None = demangle(name.encode(), None, None, ctypes.byref(ctypes.c_int()))
    return plain.decode() if plain else name
