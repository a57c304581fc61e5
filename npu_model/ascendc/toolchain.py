"""Finds a C++ compiler, and builds programs with it into a cache.

Our headers are precompiled and our runtime is compiled once. Everything in the cache is named by a
hash of what it was made from.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_model.ascendc.errors import CompileError, NotModelledError
from npu_model.files import atomic_folder

PACKAGE = Path(__file__).resolve().parent
INCLUDE = PACKAGE / "include"
MAX_CACHE_BYTES = 2**30
COMPILE_SECONDS = 600

# __NPU_ARCH__ and __CCE_AICORE__.
_ARCHITECTURES = {"310P": (2002, 200), "A2": (2201, 220), "950": (3510, 310)}
# Scalar arithmetic must round as it is written. Lines are found through frame pointers.
_FLAGS = (
    *("-std=gnu++17", "-w", "-Wno-narrowing", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsigned-char", "-fno-omit-frame-pointer", "-fno-pie", "-isystem", str(INCLUDE)),
    f"-I{INCLUDE}/libc",  # zig looks in the C library before any folder of -isystem.
)
_AS_WRITTEN = ("-O0", "-g1")
# Most host code includes these, and they take longer to read than the rest of it.
_COMMON_HEADERS = ("algorithm", "fstream", "iostream", "string", "vector")
_ERROR = re.compile(r"^(?:(.+?):(\d+):(?:\d+:)? )?(?:fatal )?error: (.*)$", re.MULTILINE)
_NEEDED_AT = re.compile(r"^(.+?):(\d+):\d+: .*(?:required from|requested here|expansion of)", re.M)
_INCLUDED_AT = re.compile(r"^(?:In file included| +) from (.+?):(\d+)[:,]", re.MULTILINE)
_ESCAPED_MARKER = re.compile(r'^# \d+ ".*\\.*', re.MULTILINE)
_UNDEFINED = re.compile(r"undefined (?:reference to|symbol:) .*|multiple definition of [^;\n]*")


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version


def compiler() -> Compiler:
    """That which CXX names; else g++, clang++, or the ziglang package's."""
    return _compiler(os.environ.get("CXX", ""), os.environ.get("PATH", ""))


@functools.cache
def _compiler(chosen: str, _path: str) -> Compiler:
    if sys.platform != "linux":
        raise NotModelledError("AscendC source runs on Linux only; on Windows, use WSL")
    commands = [shlex.split(chosen)] if chosen.strip() else [["g++"], ["clang++"]]
    if not chosen and importlib.util.find_spec("ziglang"):
        commands.append([sys.executable, "-m", "ziglang", "c++"])
    for command in commands:
        if shutil.which(command[0]):
            said = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
            flags = ["-fno-sanitize=undefined"] if "ziglang" in command else []
            return Compiler((*command, *flags), said)
    found = f"CXX is {chosen!r}, which is no program" if chosen else "none was found"
    raise FileNotFoundError(
        f"running AscendC source needs a C++ compiler, and {found}; install g++ or clang++, "
        "or run pip install 'npu-model[ziglang]'"
    )


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "npu-model/ascendc")
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder


def try_compiler(
    arguments: Iterable[str | Path], source: str | None = None
) -> subprocess.CompletedProcess[str]:
    """`source` is its standard input."""
    try:
        return subprocess.run(
            [*compiler().command, *map(str, arguments)],
            input=source or "",
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=os.environ | {"LC_ALL": "C"},
            timeout=COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler has not finished after {COMPILE_SECONDS} s") from None


def run_compiler(arguments: Iterable[str | Path], source: str | None = None) -> str:
    """Returns what it prints, and raises its first error."""
    done = try_compiler(arguments, source)
    if done.returncode:
        raise first_error(done.stderr)
    return done.stdout


def first_error(messages: str) -> CompileError | NotModelledError:
    """The compiler's first error, at the author's line even if it arose in a header of ours."""
    found = _ERROR.search(messages)
    if undefined := _UNDEFINED.search(messages):
        cure = "; if another source file defines it, run a file that includes them all"
        return CompileError(undefined[0] + cure * undefined[0].startswith("undefined"))
    if not found or not found[1]:
        return CompileError(
            (found[0] if found else messages.strip()[:500]) or "the compiler failed"
        )
    place, message = (found[1], found[2]), found[3].removeprefix("#error ").strip('"')
    if not is_authors(place[0]) and not place[0].startswith("<"):
        # g++ says where a template was needed before its error, and clang++ after it.
        following = _ERROR.search(messages, found.end())
        context = messages[: following.start() if following else None]
        callers = [*_NEEDED_AT.findall(context), *_INCLUDED_AT.findall(context)]
        place = next((each for each in callers if is_authors(each[0])), place)
    where = place[0].strip("<>") if place[0][0] == "<" else f"{Path(place[0]).name}:{place[1]}"
    if message.endswith("is not modelled"):
        return NotModelledError(f"{where}: {message}")
    error = CompileError(f"{where}: error: {message}")
    error.add_note("The compiler's messages begin:\n" + "\n".join(messages.splitlines()[:30]))
    return error


def is_authors(file: str) -> bool:
    """Whether a file is neither ours nor the system's."""
    file = os.path.normpath(file)
    ours = (f"{PACKAGE}/", "/usr/include/", "/usr/lib/", "<", "?", " ")
    elsewhere = r"/<\w[\w ]*>$|/include/c\+\+/|/ziglang/|/npu-model/ascendc/"
    return not (file.startswith(ours) or re.search(elsewhere, file))


def cached(kind: str, key: Iterable[str], make: Callable[[Path], object]) -> Path:
    """The folder that `make` has filled, now or before, for this key and this compiler."""
    text = "\0".join([*compiler().command, compiler().version, *key])
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
    folder = cache_folder() / f"{kind}-{digest}"
    if not folder.is_dir():
        try:
            with atomic_folder(folder) as draft:
                make(draft)
        except OSError:
            if not folder.is_dir():  # Otherwise another process was quicker.
                raise
        _trim_cache()
    folder.touch()
    return folder


def _trim_cache() -> None:
    """Removes what was used longest ago. Other processes may be doing the same."""
    total = 0
    with contextlib.suppress(OSError):
        for entry in sorted(cache_folder().glob("[!.]*"), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.iterdir())
            if total > MAX_CACHE_BYTES:
                # Renamed first, so that no folder is ever seen half empty.
                shutil.rmtree(entry.rename(entry.with_name(f".{entry.name}")))


@functools.cache
def _contents(*folders: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(file for folder in folders for file in folder.rglob("*") if file.is_file()):
        digest.update(bytes(file) + file.read_bytes())
    return digest.hexdigest()


def architecture_flags(family: str) -> list[str]:
    architecture, core = _ARCHITECTURES[family]
    return [f"-D__NPU_ARCH__={architecture}", f"-D__CCE_AICORE__={core}"]


def _family_flags(family: str) -> list[str]:
    return [*_FLAGS, *_AS_WRITTEN, *architecture_flags(family)]


def _header(family: str) -> Path:
    """What every source starts with. g++ finds its precompiled form beside it."""
    flags = _family_flags(family)

    def make(folder: Path) -> None:
        names = [] if compiler().is_clang else _COMMON_HEADERS
        text = "".join(f"#include <{name}>\n" for name in [*names, "kernel_operator.h"])
        (folder / "first.h").write_text(text)
        if not compiler().is_clang:
            run_compiler([*flags, "-x", "c++-header", folder / "first.h"])

    return cached("header", [*flags, _contents(INCLUDE)], make) / "first.h"


def runtime_objects() -> list[Path]:
    """One object for each folder of the runtime's sources."""
    root, objects = PACKAGE / "runtime", []
    for folder in sorted({file.parent for file in root.rglob("*.cpp")}):
        text = "".join(f'#include "{file}"\n' for file in sorted(folder.glob("*.cpp")))
        own = [file.read_text() for file in sorted(folder.glob("*.*"))]
        # The core's needs none of the other headers, and so outlasts changes to them.
        headers = (INCLUDE / "npu_model/core", INCLUDE / "acl") if folder == root else (INCLUDE,)

        def make(draft: Path, text: str = text, level: int = folder == root) -> None:
            flags = [*_FLAGS, f"-O{level:d}", "-g0", "-ffunction-sections", "-x", "c++", "-c", "-"]
            run_compiler([*flags, "-o", draft / "runtime.o"], text)

        objects.append(cached("runtime", [*_FLAGS, *own, _contents(*headers)], make) / "runtime.o")
    return objects


def preprocess(text: str, family: str, flags: Sequence[str]) -> str:
    """It keeps a reference to the precompiled header in place of that header's text."""
    own = [] if compiler().is_clang else ["-fpch-preprocess", "-ftrack-macro-expansion=0"]
    first = ["-include", str(_header(family))]
    arguments = [*_family_flags(family), *own, *first, *flags, "-E", "-x", "c++", "-"]
    preprocessed = run_compiler(arguments, text)
    return _ESCAPED_MARKER.sub(_unescaped, preprocessed) if compiler().is_clang else preprocessed


def _unescaped(marker: re.Match[str]) -> str:
    """clang writes a path's non-ASCII bytes in octal, and new versions refuse to read them so."""
    escape = rb"\\\\|\\([23][0-7]{2})"
    raw = re.sub(escape, lambda e: bytes([int(e[1], 8)]) if e[1] else e[0], os.fsencode(marker[0]))
    return os.fsdecode(raw)


def _from_preprocessed(family: str, flags: Sequence[str]) -> list[str]:
    # In clang's DWARF 5, addr2line takes the first file that is included for the standard input.
    for_clang = ["-ferror-limit=1", "-fdebug-default-version=4"]
    own = for_clang if compiler().is_clang else ["-fpreprocessed", "-fmax-errors=1"]
    return [*_family_flags(family), *own, *flags, "-x", "c++", "-"]


def check_syntax(text: str, family: str, flags: Sequence[str]) -> None:
    run_compiler([*_from_preprocessed(family, flags), "-fsyntax-only"], text)


def build(text: str, family: str, flags: Sequence[str]) -> Path:
    """The executable for some preprocessed text."""
    objects, arguments = runtime_objects(), _from_preprocessed(family, flags)

    def make(folder: Path) -> None:
        linking = ["-x", "none", *map(str, objects), "-no-pie", "-pthread"]
        run_compiler([*arguments, "-pipe", *linking, "-o", folder / "program"], text)

    return cached("program", [text, *arguments, *map(str, objects)], make) / "program"
