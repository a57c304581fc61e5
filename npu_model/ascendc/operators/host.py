"""Builds an operator's host code into a program, and runs its tiling function."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.ascendc import toolchain
from npu_model.ascendc.errors import CompileError, KernelError, NotModelledError
from npu_model.ascendc.operators.includes import Includes, follow
from npu_model.ascendc.operators.layout import SOC_NAMES, Layout, same_name
from npu_model.ascendc.operators.op_def import Attribute, OpDef, Operand
from npu_model.ascendc.operators.text import code_of
from npu_model.chips import Chip

# A tiling function reads the values of small inputs only: axes, shapes, lengths.
MAX_READABLE_BYTES = 2**20
_FAILED, _NOT_MODELLED = 71, 72  # as in host_main.cpp
_FLAGS = (
    *("-std=gnu++17", "-O0", "-w", "-Wno-narrowing", "-ffp-contract=off", "-fno-pie"),
    *("-ffunction-sections", "-fdata-sections", "-isystem", str(toolchain.INCLUDE)),
)
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|symbol: )(\w+)")
_STORAGE = {"Bool": np.bool_, "Int": np.int64, "Float": np.float32}


class Tiling(NamedTuple):
    """What a tiling function has set. `struct` is the last that it gave to SaveToBuffer."""

    data: bytes
    key: int
    block_dim: int
    workspaces: list[int]
    clears_outputs: bool
    struct: str
    struct_bytes: int


def _contents(files: Sequence[Path]) -> Iterator[str]:
    return (f"{file}:{file.read_bytes().decode('latin-1')}" for file in files)


def _our_headers(names: Sequence[Path]) -> list[Path]:
    return follow(names, [toolchain.INCLUDE]).files


def _header() -> Path:
    """What every host source starts with. g++ finds its precompiled form beside it."""
    text = '#include "npu_model/host.h"\n'

    def make(folder: Path) -> None:
        (folder / "first.h").write_text(text)
        if not toolchain.compiler().is_clang:
            output = ("-o", folder / "first.h.gch")
            toolchain.run_compiler([*_FLAGS, "-x", "c++-header", folder / "first.h", *output])

    key = [*_FLAGS, *_contents(_our_headers([toolchain.INCLUDE / "npu_model/host.h"]))]
    return toolchain.cached("host-header", key, make) / "first.h"


def _linked(objects: Sequence[Path], stubs: Sequence[str]) -> tuple[Path, list[str]]:
    """The program, which exists only if the list of undefined symbols is empty."""
    # Sources for other chips are left out, but the rest still names their functions.
    text = "namespace npu_model { void missing(const char*, bool); }\n" + "".join(
        f'void stub{n}() asm("{name}"); void stub{n}() {{ npu_model::missing("{name}", true); }}\n'
        f'int check{n} = (npu_model::missing("{name}", false), 0);\n'
        for n, name in enumerate(stubs)
    )

    def make(folder: Path) -> None:
        source = ["-x", "c++", "-"] if stubs else []
        options = ("-no-pie", "-pthread", "-Wl,--gc-sections,--no-demangle", "-o", folder / "host")
        done = toolchain.try_compiler([*objects, *source, *options], text)
        undefined = set(_UNDEFINED.findall(done.stderr)) - set(stubs)
        if done.returncode and not undefined:
            raise toolchain.first_error(done.stderr)
        (folder / "undefined").write_text(" ".join(sorted(undefined)))

    folder = toolchain.cached("host", [*map(str, objects), text], make)
    return folder / "host", (folder / "undefined").read_text().split()


def _defines(source: Path, symbols: Sequence[str]) -> bool:
    """Whether a source seems to define one of the mangled symbols."""
    text = code_of(source)
    for symbol in symbols:
        # A mangled name holds each of its scopes after its length, and then its parameters' types.
        names, rest = [], re.sub(r"^_Z(T[VI])?N?K?", "", symbol)
        while length := re.match(r"\d+", rest):
            end = length.end() + int(length[0])
            names.append(rest[length.end() : end])
            rest = rest[end:]
        *scopes, name = names or [symbol]
        defined = rf"\b{name}(::|\s*\([^;{{}}]*\)[\w\s]*{{|\s*=)"
        if re.search(defined, text) and all(scope in text for scope in scopes):
            return True
    return False


@dataclasses.dataclass(frozen=True)
class Host:
    """The host code of the operator whose kernel is called `kernel`."""

    layout: Layout
    kernel: str
    chip: Chip
    folders: tuple[Path, ...]
    definitions: tuple[str, ...]
    time_limit_s: int

    @functools.cached_property
    def sources(self) -> list[Path]:
        return self.layout.host_sources(self.kernel)

    @property
    def flags(self) -> list[str]:
        return [*(f"-I{folder}" for folder in self.folders), *self.definitions]

    def includes(self, sources: Sequence[Path]) -> Includes:
        return follow(sources, self.folders, self.layout)

    def _arguments(self, source: Path, includes: Includes) -> list[str | Path]:
        return [*_FLAGS, "-include", _header(), *self.flags, *includes.flags(), "-x", "c++", source]

    def _object(self, source: Path) -> Path:
        includes = self.includes([source])
        arguments = self._arguments(source, includes)
        ours = _our_headers([toolchain.INCLUDE / "tiling/tiling_api.h"])
        key = [*map(str, arguments), *_contents([*includes.files, *ours])]

        def make(folder: Path) -> None:
            toolchain.run_compiler([*arguments, "-pipe", "-c", "-o", folder / "host.o"])

        return toolchain.cached("host-object", key, make) / "host.o"

    @staticmethod
    def _main() -> Path:
        source = Path(__file__).with_name("host_main.cpp")

        def make(folder: Path) -> None:
            first = ("-include", _header())
            toolchain.run_compiler([*_FLAGS, *first, source, "-c", "-o", folder / "main.o"])

        return (
            toolchain.cached("host-main", [str(_header()), *_contents([source])], make) / "main.o"
        )

    def _program(self, own: Sequence[Path]) -> Path:
        """What the sources leave undefined is looked for in the library, and else stood in for."""
        if not own:
            raise ValueError(
                f"{self.layout.folder} has no host code in op_host; give the tiling to launch"
            )
        sources, objects = list(own), [*map(self._object, own), self._main()]
        stubs: list[str] = []
        while True:
            program, undefined = _linked(objects, stubs)
            if not undefined:
                return program
            spare = self.layout.shared_sources(self.includes(sources).files)
            found = [path for path in spare if path not in sources and _defines(path, undefined)]
            sources += found
            for path in found:
                with contextlib.suppress(CompileError, NotModelledError):
                    objects.append(self._object(path))
            stubs = [] if found else stubs + undefined

    def _run(self, program: Path, request: bytes, what: str) -> Any:
        numbers = {
            each.name: each.value
            for each in self.chip.constants
            if type(each.value) in (int, float)
        }
        numbers["family"] = list(SOC_NAMES).index(self.chip.family)
        chip = " ".join(f"{name} {value}" for name, value in numbers.items())
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            files = Path(folder, "request"), Path(folder, "reply")
            files[0].write_bytes(request)
            try:
                status = subprocess.run(
                    [program, *files],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"NPU_MODEL_CHIP": chip},
                    timeout=self.time_limit_s,
                ).returncode
            except subprocess.TimeoutExpired:
                raise KernelError(f"{what} was stopped after {self.time_limit_s} s") from None
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
            said = log.read().decode(errors="replace")
            if status == 0 and files[1].exists():
                sys.stderr.write(said)
                return json.loads(files[1].read_bytes(), strict=False)
        lines = said.splitlines()[-10:]
        if status == _NOT_MODELLED:
            raise NotModelledError(f"{what}: {lines[-1]} is not modelled")
        if status == _FAILED:
            reason = lines.pop()
        else:
            reason = (
                f"it was ended by {signal.Signals(-status).name}"
                if status < 0
                else "it called exit"
            )
        raise KernelError("\n".join([f"{what} failed: {reason}", *lines]))

    def _declared(self, program: Path) -> tuple[int, OpDef]:
        described = self._run(program, b"", "the operator's declaration")
        names = [each[0] for each in described]
        for place, name in enumerate(names):
            if same_name(name, self.kernel) or len(names) == 1:
                return place, OpDef.for_family(described[place], self.chip.family)
        raise ValueError(
            f"op_host declares no operator for the kernel {self.kernel} with OP_ADD; "
            f"it declares {', '.join(names) or 'none'}"
        )

    def declaration(self) -> OpDef:
        """It needs only the source that holds OP_ADD to compile."""
        sources = [source for source in self.sources if "OP_ADD" in code_of(source)]
        return self._declared(self._program(sources))[1]

    def built(self) -> "HostProgram":
        program = self._program(self.sources)
        return HostProgram(self, program, *self._declared(program))


class HostProgram(NamedTuple):
    host: Host
    path: Path
    place: int
    op_def: OpDef

    def tile(self, operands: Sequence[Operand], attributes: Sequence[Any]) -> Tiling:
        inputs = len(self.op_def.inputs)
        words: list[int | bytes] = [self.place]
        for side in (operands[:inputs], operands[inputs:]):
            words.append(len(side))
            for operand in side:
                words += _operand(operand)
        words.append(len(attributes))
        for declared, value in zip(self.op_def.attributes, attributes, strict=True):
            words += _attribute(declared, value)
        request = b" ".join(
            b"%d %b" % (len(word), word) if isinstance(word, bytes) else b"%d" % word
            for word in words
        )
        what = f"the tiling function of {self.op_def.op_type}"
        data, *rest = self.host._run(self.path, request, what)
        tiling = Tiling(bytes(data), *rest)
        if not tiling.block_dim:
            raise KernelError(f"{what} set no block_dim above 0 with SetBlockDim")
        return tiling


def _operand(operand: Operand) -> Iterator[int | bytes]:
    yield len(operand.tensors)
    for tensor in operand.tensors:
        yield from (operand.type_code, operand.format_code, len(tensor.shape), *tensor.shape)
        if hasattr(tensor, "__array__") and tensor.nbytes <= MAX_READABLE_BYTES:
            yield from (1, np.asarray(tensor).tobytes())
        else:
            yield 0


def _attribute(declared: Attribute, value: Any) -> Iterator[int | bytes]:
    depth = declared.kind.count("List")
    yield depth
    if isinstance(value, str):
        yield value.encode()
        return
    if depth == 2:
        yield len(value)
    for items in value if depth == 2 else [value]:
        if depth:
            yield len(items)
        yield np.array(items, _STORAGE[declared.kind.replace("List", "")]).tobytes()
