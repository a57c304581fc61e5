"""Which files of an operator's folder are built for a chip, and where its includes lead."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from npu_model.ascendc.operators.text import code_of

# By family: the names of its chips in an OpDef, and its folders for one architecture.
SOC_NAMES = {
    "310P": ("ascend310p",),
    "A2": ("ascend910b", "ascend910_93"),
    "950": ("ascend950", "ascend910_95"),
}
_ARCHITECTURES = {"310P": ("arch20",), "A2": ("arch22", "arch32"), "950": ("arch35", "apt")}
_SHARED_FOLDERS = (
    "common/inc",
    "common/inc/op_host",
    "common/inc/op_kernel",
    "common/include",
    "utils/inc",
    ".",
)
_SUFFIXES = (".cpp", ".cc", ".asc")
_REGISTERS_TILING = re.compile(r"\b(IMPL_OP_OPTILING|IMPL_OP|SetTiling)\s*\(")


def same_name(a: str, b: str) -> bool:
    """Whether two names differ only as AddCustom and add_custom do."""
    return a.replace("_", "").lower() == b.replace("_", "").lower()


def _sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in _SUFFIXES)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`folder` holds op_kernel and op_host. It may be one of many in a library such as ops-nn."""

    folder: Path
    family: str

    @functools.cached_property
    def library(self) -> Path | None:
        """The root of the library, which holds the headers that its operators share."""
        for parent in self.folder.parents[:4]:
            if (parent / "common/inc").is_dir() or (parent / "common/include").is_dir():
                return parent
        return None

    def _operators(self, name: str) -> Iterator[Path]:
        """The operators of that name, nearest first."""
        if name == self.folder.name:
            yield self.folder
        yield self.folder.parent / name
        if self.library and re.fullmatch(r"\w+", name):
            yield from sorted(self.library.glob(f"*/{name}"))

    def find(self, name: str) -> Path | None:
        """Where an include leads that the compiler would not find by itself.

        The libraries build kernels in a copy of their tree, which has no op_kernel folders: there
        "../other/file.h" is a file of the operator `other`, and "../inc/file.h" a shared one.
        """
        first, _, rest = re.sub(r"^(\.\./)+", "", name).partition("/")
        own = [self.folder, *self._dependencies]
        places = [folder / side / name for folder in own for side in ("op_kernel", "op_host")]
        if self.library:
            places += [self.library / shared / name for shared in _SHARED_FOLDERS]
            if first == "inc":
                places.append(self.library / "common/inc/op_kernel" / rest)
        if rest:
            for operator in self._operators(first):
                # Without the dots, "log/log.h" is the vendor's and not the operator log's.
                places += [operator / "op_kernel" / rest] * name.startswith("../")
                places.append(operator / rest)
        return next((Path(os.path.normpath(place)) for place in places if place.is_file()), None)

    def _is_for_others(self, path: Path) -> bool:
        """Whether a file's name or folder says that it is for another architecture."""
        base = self.folder if self.folder in path.parents else path.parent.parent
        marks = re.findall(r"arch\d\d|(?<=_)apt(?=\.)", str(path.relative_to(base)))
        return bool(marks) and not set(marks) & set(_ARCHITECTURES[self.family])

    def _cmake(self, *folders: str) -> str:
        files = (self.folder / folder / "CMakeLists.txt" for folder in folders)
        texts = (file.read_text(errors="replace") for file in files if file.is_file())
        return re.sub(r"#.*", "", "\n".join(texts))

    def _build_rule(self) -> str:
        """The arguments of the CMake call that builds the kernel for this chip, if there is one."""
        rules: list[str] = re.findall(r"add_kernel_sources\(([^)]*)\)", self._cmake("op_kernel"))
        return next((rule for rule in rules if set(rule.split()) & set(SOC_NAMES[self.family])), "")

    @property
    def auto_sync(self) -> bool:
        text = self._cmake("op_kernel", "op_host", ".")
        is_off = "--cce-auto-sync=off" in text and not re.search("--cce-auto-sync(?!=off)", text)
        return not (is_off or re.search(r"AUTO_SYNC\s+false", self._build_rule(), re.IGNORECASE))

    def kernel_file(self, entry: str | None) -> Path:
        kernels = self.folder / "op_kernel"
        named = re.search(r"KERNEL_SRC\s+([\w./]+)", self._build_rule())
        if named and (kernels / named[1]).is_file():
            return kernels / named[1]
        files = _sources(kernels)
        wanted = re.escape((entry or self.folder.name).partition("<")[0].strip())
        tests: tuple[Callable[[Path], object], ...] = (
            lambda path: not self._is_for_others(path),
            lambda path: "__global__" in code_of(path),
            lambda path: entry and re.search(rf"\b{wanted}\s*\(", code_of(path)),
            lambda path: re.search(
                "|".join(_ARCHITECTURES[self.family]), str(path.relative_to(kernels))
            ),
            lambda path: same_name(path.stem, wanted),
        )
        for fits in tests:
            files = [path for path in files if fits(path)] or files
        if not files:
            raise ValueError(f"{kernels} holds no .cpp file")
        if len(files) > 1:
            names = ", ".join(path.stem for path in files)
            raise ValueError(f"{kernels} holds several kernels; choose one of {names} with entry")
        return files[0]

    @functools.cached_property
    def _dependencies(self) -> list[Path]:
        """The operators that the folder's CMake files name as its dependencies."""
        lists = re.findall(r"DEPENDENCIES((?:\s+[a-z]\w*)+)", self._cmake(".", "op_host"))
        found = (
            next(filter(Path.is_dir, self._operators(name)), None)
            for name in "".join(lists).split()
        )
        return [path for path in found if path]

    @staticmethod
    def _host_files(folder: Path) -> list[Path]:
        """All but the aclnn layer and the graph's shape inference, which are not run."""
        host = folder / "op_host"
        return [
            path
            for path in _sources(host)
            if not re.search("op_api|aclnn_", str(path.relative_to(host)))
            and not (
                re.search("infer_?shape|_proto|_graph", path.stem)
                and not re.search(r"\b(OP_ADD|IMPL_OP_OPTILING)\b", code_of(path))
            )
        ]

    def host_sources(self, kernel: str) -> list[Path]:
        """The sources that declare the kernel's operator and register its tiling."""
        declared = {
            path: re.findall(r"\bOP_ADD\s*\(\s*(\w+)", code_of(path))
            for path in self._host_files(self.folder)
        }
        every = [name for names in declared.values() for name in names]
        own = [name for name in every if same_name(name, kernel)] or every
        files = [path for path, names in declared.items() if not names or set(names) & set(own)]
        if own:
            registers = re.compile(rf'\b(IMPL_OP|REGISTER_)\w*\(\s*"?({"|".join(own)})\b')
            for operator in self._dependencies:
                files += [
                    path for path in self._host_files(operator) if registers.search(code_of(path))
                ]
        chosen = [path for path in files if not self._is_for_others(path)]
        if not any(_REGISTERS_TILING.search(code_of(path)) for path in chosen):
            # One architecture's tiling often serves the others too.
            newest = [path for path in files if "arch35" in path.name + path.parent.name]
            older = [path for path in files if path not in newest]
            has_tiling = any(_REGISTERS_TILING.search(code_of(path)) for path in older)
            chosen = older if has_tiling else files
        return list(dict.fromkeys(chosen))

    def shared_sources(self, headers: Sequence[Path]) -> list[Path]:
        """The library's sources that may define what these headers declare."""
        places = [path for operator in self._dependencies for path in self._host_files(operator)]
        for folder in dict.fromkeys(header.parent for header in headers):
            if "op_host" in folder.parts[-3:]:
                places += sorted(folder.glob("*.cpp"))
        if self.library:
            names = {header.stem for header in headers}
            places += [path for path in _sources(self.library / "common/src") if path.stem in names]
        return [path for path in dict.fromkeys(places) if not self._is_for_others(path)]
