"""Includes that the compiler would not find: the vendor's headers, and other operators' files.

The vendor has hundreds of headers, whose contents all come from a few of ours. So the includes of
a source are followed as text, and a small header is generated for each name that leads nowhere.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_model.ascendc import toolchain
from npu_model.ascendc.operators.layout import Layout
from npu_model.ascendc.operators.text import code_of

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.MULTILINE)
# Generated headers lie this deep, so that a name may start with as many "../".
_DEPTH = "1/2/3/4/5/6"

_NOT_MODELLED = {
    r"(.*/)?(catlass|tla|act)/.*": "CATLASS",
    r"(.*/)?(atvoss|atvc)/.*|atv(oss|c)\.h": "ATVOSS",
    r"(.*/)?(hccl|shmem)[/._].*": "HCCL",
    r"(.*/)?simt_api/.*": "SIMT",
    r"(.*/)?c_api/.*": "the C API",
    r"(.*/)?(tensor_api|blaze|cmct|pto)/.*": "the tensor API",
    r"(.*/)?(micro_api|reg_compute)/.*": "the register API (Reg, MicroAPI)",
}
# The first pattern that fits gives the headers of ours that stand for the name.
_STAND_INS = {
    r"(.*/)?(platform_ascendc|soc_spec|platform_infos?(_def)?)\.h": [
        "tiling/platform/platform_ascendc.h"
    ],
    r"(.*/)?securec\.h": ["npu_model/operators/secure_c.h"],
    r"(.*/)?op_kernel/(math|platform)_util\.h": ["npu_model/operators/integers.h"],
    r"(.*/)?template_argument\.h|graph/c_types\.h": [],
    r"(.*/)?kernel_tiling\.h": ["kernel_tiling/kernel_tiling.h"],
    r"tiling/.*|(lib|adv_api)/.*tiling\w*\.h|tiling_api\.h": ["tiling/tiling_api.h"],
    r"(lib|adv_api)/(.*/)?matmul.*": ["lib/matmul_intf.h"],
    r"kernel_\w+\.h|(lib|adv_api|basic_api|impl|utils/(std|debug)|interface|dav_\w+)/.*": [],
    r"(activation|math|normalization|pad|quantization|reduce|sort|transpose|index)/\w+\.h": [],
    r"(tikicpulib|cce_aicore_intrinsics|compiler_def)\.h": [],
    r"(register|exe_graph|graph|platform|log|util|op_common|toolchain|base|external)/.*": [],
    r"op_host/(util/.*|tiling_base_(util|class)\.h|infershape_\w+_util\.h)|[as]log(_pub)?\.h": [],
    # Many sources include it without using it. Where it is installed, it is found first.
    r"nlohmann/json\.hpp": [],
}


class Includes(NamedTuple):
    """`files` are the author's, `ours` those of our headers that they name."""

    files: list[Path]
    ours: list[Path]
    forwarded: dict[str, Path]
    unresolved: list[str]

    def text(self) -> str:
        return "\n".join(map(code_of, self.files))

    def flags(self, *, blank: bool = False) -> list[str]:
        """Options that let the compiler find the rest. `blank` empties all but the author's."""
        headers = {name: "" if blank else _stand_in(name) for name in self.unresolved}
        if blank:
            headers |= {str(path.relative_to(toolchain.INCLUDE)): "" for path in self.ours}
        headers |= {name: f'#include "{path}"\n' for name, path in self.forwarded.items()}
        # <random> and "random/common.h" cannot share a folder, so bare names lie apart.
        groups: dict[bool, dict[str, str]] = {}
        for name, text in headers.items():
            if text is not None:
                groups.setdefault(bool(Path(name).suffix), {})[name] = text
        return [f"-idirafter{_folder_of(group) / _DEPTH}" for group in groups.values()]


def _stand_in(name: str) -> str | None:
    for pattern, what in _NOT_MODELLED.items():
        if re.fullmatch(pattern, name):
            return f'#error "{what} ({name}) is not modelled"\n'
    for pattern, headers in _STAND_INS.items():
        if re.fullmatch(pattern, name):
            return "".join(f'#include "{header}"\n' for header in headers)
    return None


def _folder_of(headers: Mapping[str, str]) -> Path:
    def make(folder: Path) -> None:
        (folder / _DEPTH).mkdir(parents=True)
        for name, text in headers.items():
            path = Path(os.path.normpath(folder / _DEPTH / name))
            if folder in path.parents:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, errors="surrogateescape")

    return toolchain.cached("includes", (f"{name}:{text}" for name, text in headers.items()), make)


def follow(
    sources: Iterable[Path], folders: Sequence[Path], layout: Layout | None = None
) -> Includes:
    """Everything that the sources may include, whatever their conditions turn out to be."""
    found = Includes(list(sources), [], {}, [])
    for file in found.files:
        for name in _INCLUDE.findall(code_of(file)):
            places = (folder / name for folder in (file.parent, *folders))
            path = next((Path(os.path.normpath(at)) for at in places if at.is_file()), None)
            if not path and (toolchain.INCLUDE / name).is_file():
                found.ours.append(toolchain.INCLUDE / name)
                continue
            if not path and layout and (path := layout.find(name)):
                found.forwarded[name] = path
            if not path and name not in found.unresolved:
                found.unresolved.append(name)
            if path and path not in found.files:
                found.files.append(path)
    return found


def own_text(
    sources: Sequence[Path],
    includes: Includes,
    family: str,
    flags: Sequence[str],
    prelude: str = "",
) -> str:
    """The sources after preprocessing, with the vendor's macros left as they are written.

    It needs none of the vendor's or the system's headers, and goes on past errors.
    """
    text = prelude + "".join(f'#include "{source}"\n' for source in sources)
    options = [*toolchain.architecture_flags(family), *flags, *includes.flags(blank=True)]
    return toolchain.try_compiler(
        [*options, "-nostdinc", "-w", "-E", "-P", "-x", "c++", "-"], text
    ).stdout
