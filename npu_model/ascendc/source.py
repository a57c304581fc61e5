"""`Source`: an AscendC file, ready to be launched or run."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_model.arguments import one_of, whole_number
from npu_model.ascendc import toolchain
from npu_model.ascendc.arguments import Request, launcher, pointer_to
from npu_model.ascendc.child import MALLOC_FILLS, TIME_LIMIT_S, Command, Output
from npu_model.ascendc.errors import NotModelledError
from npu_model.ascendc.launch import Launch, Run
from npu_model.ascendc.rewriting import (
    CUBE_ONLY,
    DECLARATIONS,
    KINDS,
    Kernel,
    Rewritten,
    own_files,
    rewrite,
)
from npu_model.ascendc.session import run_program
from npu_model.chips import Chip

MAX_BLOCKS = 65535

_PLAIN_TYPES = r"\w+_t|void|bool|char|int|half|float|double|[A-Z]\d?|DTYPE_\w+"


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An AscendC file, with what it is compiled with. `load` makes one.

    The file is read when it is first needed, and not again; load it anew after an edit.

    Attributes:
        path: The file.
        entry: The kernel to launch, with its template arguments if it has any.
        chip: The chip that is modelled.
        include: Further folders of headers.
        define: Macros.
        kind: The cores to launch on, in place of those that the source says: "vector", "cube",
            "mix_1_1" or "mix_1_2".
        auto_sync: Whether the vendor's compiler is taken to add its automatic flags and barriers.
        time_limit_s: The processor time that a kernel, or the host code between two, may take.
        tiling_type: The struct that a dict fills behind a pointer to bytes, if the source does not
            show which.
        tiling_key: What KERNEL_TASK_TYPE compares its key with.
        prelude: C++ that goes before the file.
        epilogue: C++ that goes after it.
        flags: Further options for the compiler.
        malloc_fill: What memory from aclrtMalloc holds until it is written: "zero" or "nan".
    """

    path: Path
    entry: str | None
    chip: Chip
    include: tuple[Path, ...] = ()
    define: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kind: str | None = None
    auto_sync: bool = True
    time_limit_s: int = TIME_LIMIT_S
    tiling_type: str | None = None
    tiling_key: int = 0
    prelude: str = dataclasses.field(default="", repr=False)
    epilogue: str = dataclasses.field(default="", repr=False)
    flags: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    malloc_fill: str = "zero"

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of its `__global__` functions."""
        return tuple(dict.fromkeys(kernel.name for kernel in self._kernels))

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the entry's parameters."""
        return self._kernel.parameters

    @property
    def has_main(self) -> bool:
        """Whether `run` can run it."""
        return bool(re.search(r"\b(?:int|int32_t|auto)\s+main\s*\(", self._rewritten.own_code))

    def launch(
        self, arguments: Mapping[str, Any], block_dim: int = 1, *, output: Output = None
    ) -> Launch:
        """Runs the entry on `block_dim` blocks.

        Args:
            arguments: A value for each parameter, by name. An array goes to GM, as does
                `empty(...)`; a number goes by value; None is a null pointer. A dict fills a
                struct, by value or behind a pointer, and so do its raw `bytes`.
            block_dim: The first number of `<<<>>>`.
            output: A file for what the kernel prints; by default this process's standard output.

        Raises:
            CompileError: If the source does not compile.
            NotModelledError: If it uses something that is not modelled.
            KernelError: If it crashes, never ends, or makes a call that no chip would take.
        """
        blocks = whole_number("block_dim", block_dim, least=1, most=MAX_BLOCKS)
        kernel, entry = self._kernel, self._entry
        # Without dicts, one build serves every kernel of the file.
        has_dict = isinstance(arguments, Mapping) and any(
            isinstance(value, Mapping) for value in arguments.values()
        )
        plain = {each.name: each for each in self._kernels if not each.is_template}
        entries = {entry: kernel} if has_dict or kernel.is_template else plain
        request = self._request(list(entries).index(entry), blocks)
        request.add_arguments(kernel, arguments)
        structs = {name: self._struct_behind(name) for name in request.fields}
        program = self._built(launcher(entries, kernel, request.fields, structs))
        return self._run(program, request, output=output).launches[0]

    def call(self, tensors: Mapping[str, Any], attributes: Mapping[str, Any] = {}) -> Launch:
        """Runs an operator's tiling function and then its kernel; see `OperatorSource.call`."""
        raise ValueError(f"call needs an operator's folder, and {self.path.name} lies in none")

    def run(
        self,
        args: Sequence[str] = (),
        *,
        cwd: str | os.PathLike[str] | None = None,
        output: Output = None,
    ) -> Run:
        """Runs the file's own `main`, and returns its exit code and its launches.

        Args:
            args: Its command line.
            cwd: The folder to run in; by default the present one.
            output: A file for its standard output; by default that of this process.
        """
        if not self.has_main:
            raise ValueError(f"{self.path.name} has no main; launch its kernel with arguments")
        program = self._built(launcher({}, None, {}, {}))
        return self._run(program, self._request(-1, 0), args, cwd, output)

    def check_syntax(self) -> None:
        """Raises `CompileError` unless the source compiles. Nothing is built or run."""
        used = f"{pointer_to(self._entry, self._kernel)}\n" if self.entry else ""
        toolchain.check_syntax(self._rewritten.text + used, self.chip.family, self.flags)

    @functools.cached_property
    def _builds(self) -> dict[str, Rewritten]:
        """The text as the vendor's compiler sees it for each kind of core, where those differ."""
        if self.chip.unified:
            return {"vector": self._rewritten_with(["__DAV_M200__"])}
        core = "C220" if self.chip.family == "A2" else "C310"
        macros = {
            kind: [f"__DAV_{core}__", f"__DAV_{core}_{word}__", f"__DAV_{word}__"]
            for kind, word in (("vector", "VEC"), ("cube", "CUBE"))
        }
        builds = {"vector": self._rewritten_with(macros["vector"])}
        files = [self.path, *map(Path, own_files(builds["vector"].text))]
        if any(file.is_file() and b"__DAV_" in file.read_bytes() for file in files):
            cube = self._rewritten_with(macros["cube"])
            if cube.own_code.split() != builds["vector"].own_code.split():
                builds["cube"] = cube
        return builds

    @property
    def _built_kind(self) -> str:
        """Which of the builds is run."""
        kinds = {kernel.kind for build in self._builds.values() for kernel in build.kernels}
        is_cube = self.kind == "cube" if self.kind else kinds == {"cube"}
        return "cube" if is_cube and "cube" in self._builds else "vector"

    @property
    def _rewritten(self) -> Rewritten:
        return self._builds[self._built_kind]

    def _rewritten_with(self, built_in: Sequence[str]) -> Rewritten:
        # Macros follow our own headers, so that one such as N cannot break them.
        lines = ['#line 1 "<the options>"', DECLARATIONS]
        lines += (f"#define {name} 1" for name in built_in)
        lines += (f"#define {name} {value}" for name, value in self.define.items())
        lines += (self.prelude, f'#include "{self.path.absolute()}"', self.epilogue)
        lines += ("#ifdef ASCENDC_CUBE_ONLY", CUBE_ONLY, "#endif", "")
        flags = [*(f"-I{folder.absolute()}" for folder in self.include), *self.flags]
        return rewrite(toolchain.preprocess("\n".join(lines), self.chip.family, flags))

    @functools.cached_property
    def _kernels(self) -> tuple[Kernel, ...]:
        return self._rewritten.kernels

    @property
    def _kernel(self) -> Kernel:
        kernels, listed = self._kernels, ", ".join(self.kernels)
        if not kernels:
            raise ValueError(f"{self.path.name} defines no __global__ function")
        if self.entry is None and len(self.kernels) > 1:
            raise ValueError(
                f"{self.path.name} has several kernels; give one as entry (--entry): {listed}"
            )
        name = (self.entry or kernels[0].name).partition("<")[0].strip()
        found = [each for each in self.kernels if f"::{each}".endswith(f"::{name}")]
        if len(found) != 1 and name not in self.kernels:
            raise ValueError(f"entry must be one of {listed}; got {self.entry!r}")
        overloads = [kernel for kernel in kernels if kernel.name == min(found, key=len)]
        # As in C++, a name without template arguments means the plain function if there is one.
        fitting = [each for each in overloads if each.is_template == ("<" in (self.entry or ""))]
        if len(fitting) > 1:
            listed = " and ".join(f"{name}({', '.join(each.types)})" for each in fitting)
            raise ValueError(
                f"entry cannot choose between {listed}; rename one, or launch it from a main"
            )
        return (fitting or overloads)[0]

    @property
    def _entry(self) -> str:
        kernel, (_, bracket, rest) = self._kernel, (self.entry or "").partition("<")
        if kernel.is_template and not bracket:
            raise ValueError(
                f"{kernel.name} is a template; give its arguments in entry, as {kernel.name}<...>"
            )
        if bracket and not kernel.is_template:
            raise ValueError(f"{kernel.name} is no template; got the entry {self.entry!r}")
        return kernel.name + bracket + rest

    def _struct_behind(self, name: str) -> str:
        """The struct that a parameter stands for, unless its own type says."""
        spelt = self._kernel.types[self.parameters.index(name)]
        if not re.fullmatch(r"(const )?(uint8_t|void|char|unsigned char) ?\*.*", spelt):
            return "void"
        cast = rf"[(<]\s*(?:const\s+)?([\w:]+)\s*\*\s*[)>]\s*\(?\s*{name}\b"
        casts = re.findall(cast, self._rewritten.own_code)
        found = self.tiling_type or next(
            (t for t in casts if not re.fullmatch(_PLAIN_TYPES, t)), None
        )
        if found is None:
            raise ValueError(
                f"{name} is a pointer to bytes, and the source does not show which struct a dict "
                "would fill; give the struct's bytes, or name it as tiling_type"
            )
        return found

    def _request(self, kernel: int, blocks: int) -> Request:
        kind = -1 if self.kind is None else KINDS.index(one_of("kind", self.kind, KINDS))
        return Request(kernel, blocks, kind, self.tiling_key)

    def _built(self, launching: str) -> Path:
        return toolchain.build(self._rewritten.text + launching, self.chip.family, self.flags)

    def _run(
        self,
        program: Path,
        request: Request,
        args: Sequence[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        output: Output = None,
    ) -> Run:
        limit = whole_number("time_limit_s", self.time_limit_s, least=1, most=10**5)
        if not self.kind:
            self._require_one_kind(k.kind for each in self._builds.values() for k in each.kernels)
        sys.stdout.flush()
        fill = one_of("malloc_fill", self.malloc_fill, MALLOC_FILLS)
        command = Command(program, args, cwd, output, self.chip.name, limit, fill)
        ran = run_program(command, self.chip, request, auto_sync=self.auto_sync)
        self._require_one_kind(launch.kind for launch in ran.launches)
        return ran

    def _require_one_kind(self, kinds: Iterable[str]) -> None:
        if len(self._builds) > 1 and set(kinds) - {self._built_kind}:
            raise NotModelledError(
                f"{self.path.name}: choosing between cube and vector code with #if and the __DAV_ "
                "macros is not modelled; use `if ASCEND_IS_AIC`, or launch one kind of core"
            )
