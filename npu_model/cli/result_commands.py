"""The commands that test results: `diagnose`, `golden`, `compare` and `self-check`."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npu_model.arguments import one_of
from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer
from npu_model.reports import Section, fields_text, render

if TYPE_CHECKING:
    from npu_model.compare import Comparison
    from npu_model.diagnosis import Diagnosis

# The default standard passes an output of zeros if the golden is small, so it cannot decide alone.
_GROSS_NRMSE = 0.02


AllStandards = Annotated[
    bool,
    typer.Option("--all-standards", help="Print every vendor standard, not only the default one."),
]


def diagnose(
    kernel: Annotated[
        str | None,
        typer.Argument(
            metavar="KERNEL",
            help="Your own jax.numpy function or Kernel, as module:NAME, or one of gdr, softmax, "
            "matmul and matmul-leaky-relu. Leave it out with --probe.",
        ),
    ] = None,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            help="A file or folder of inputs, with the results in it or in further ones. Or a "
            "folder that npu-model golden wrote.",
        ),
    ] = None,
    inputs: options.InputsFile = None,
    observed: Annotated[
        list[Path] | None,
        typer.Option(
            "--observed",
            metavar="PATH",
            help="A file or folder of outputs and intermediates. A lone array is the main output.",
        ),
    ] = None,
    array: Annotated[
        list[str] | None,
        typer.Option(
            "--array",
            metavar="NAME=SOURCE[:TYPE][:SHAPE][:NZ]",
            help="One input, output or intermediate: a file, or an array of the other files such "
            "as input_0, desc_7, or desc_7[0] for its first call. A raw input needs its type and "
            "shape, or --size. "
            ":pitch=N is for padded rows.",
        ),
    ] = None,
    size: options.Sizes = None,
    argument: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A small input, such as scale=0.088 or axis=1."
        ),
    ] = None,
    case: Annotated[
        str | None,
        typer.Option(
            "--case", metavar="NAME", help="One case of a golden folder, or a built-in one."
        ),
    ] = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    template: options.Template = None,
    scheduler: options.Scheduler = None,
    arithmetic: options.ArithmeticFields = None,
    probe: Annotated[
        Path | None,
        typer.Option(
            "--probe", metavar="FOLDER", help="Read the results of golden --probe instead."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Draw the error map (.png, .svg or .pdf)."),
    ] = None,
    program: Annotated[
        bool,
        typer.Option(
            "--program",
            help="Name the core and the line of the Kernel's tile program that write the first "
            "wrong value.",
        ),
    ] = False,
    all_standards: AllStandards = False,
    as_json: options.AsJson = False,
) -> Answer:
    """Tell whether results show rounding or a bug, and where.

    The verdict is bit-equal, rounding or bug. The exit code is 1 for a bug. The report also says
    if the kernel is only less precise than the reference, and not broken.

    \b
    Examples:
      npu-model diagnose golden:rms_norm dump.npz --plot errors.png
      npu-model diagnose golden:rms_norm --array x=x.bin:fp16:8,256 --array out=y.bin
      npu-model diagnose gdr dump.npz
      npu-model diagnose softmax --array x=x.bin:fp16:4,8192,128 --array y=y.bin
      npu-model diagnose gdr inputs outputs --size tokens=200,heads=4
      npu-model diagnose gdr --inputs in.npz --observed dump.log --array chunk0_T=desc_7
      npu-model diagnose gdr cases
      npu-model diagnose --probe probe
    """
    path, further = (paths[0], paths[1:]) if paths else (None, [])
    tiling_options = chip, tiling, template, scheduler
    describes_a_call = any(
        (further, inputs, observed, array, size, argument, arithmetic, program, *tiling_options)
    )
    if (probe is None) == (kernel is None) or (probe and (describes_a_call or case or plot)):
        raise ValueError("give a KERNEL and its dump, or --probe FOLDER alone")
    output.check_paths(None, plot, inputs, path)
    from npu_model.cli.dump_options import Call, Files, diagnose_files
    from npu_model.cli.function_dumps import diagnose_function
    from npu_model.cli.job import TilingOptions, load_kernel, load_named, with_overrides
    from npu_model.diagnosis.report import BUG
    from npu_model.golden import diagnose_folder, identify_folder
    from npu_model.golden.manifest import MANIFEST
    from npu_model.numerics import EXACT

    if kernel is None:
        assert probe is not None
        learnt = identify_folder(probe)
        return answer(learnt, learnt.to_dict, as_json=as_json, is_finding=bool(learnt.unmodelled))
    files = Files(inputs or path, [*(paths or ()), *(observed or ())], array or ())
    folder = None
    notes: list[str]
    if callable(function := load_named(kernel)):
        given: dict[str, object] = {
            "size": size,
            "case": case,
            "tiling": tiling,
            "template": template,
        }
        given |= {"scheduler": scheduler, "program": program}
        if unsuited := [option for option, value in given.items() if value]:
            raise ValueError(f"{kernel} is a plain function, so leave out --{unsuited[0]}")
        found, notes = diagnose_function(function, files, argument or (), chip, arithmetic or ())
    elif path is not None and (path / MANIFEST).exists():
        if describes_a_call or all_standards:
            raise ValueError(
                f"{path} has a manifest, so give only --case, --plot or --json with it"
            )
        folder = diagnose_folder(load_kernel(kernel), path, case=case)
        found, notes = folder.worst, []
    else:
        asked = TilingOptions(tiling or (), template, scheduler)
        chosen = with_overrides("--arithmetic", arithmetic, EXACT)
        call = Call(case, size or (), argument or (), chip, asked, chosen)
        found, notes = diagnose_files(load_kernel(kernel), files, call)
        found = _with_own_program(found, chip) if program else found
    report = folder or (found.with_all_standards() if all_standards else found)
    if as_json and not folder:
        # The diagnosis prints its own notes, so only JSON needs them added.
        notes = [*notes, *found.notes]
    if plot:
        found.save_plot(plot)
    data = {"kernel": found.kernel, **report.to_dict()}
    return answer(
        report, lambda: data, as_json=as_json, notes=notes, is_finding=found.verdict == BUG
    )


def _with_own_program(found: "Diagnosis", chip: str | None) -> "Diagnosis":
    from npu_model.chips import get_chip
    from npu_model.diagnosis.writers import with_writer

    if found.place is None:
        return found
    runs = found._shown.runs
    kernel, problem = runs.kernel, runs.kernel.problem_of(runs.guide.inputs)
    program = kernel.build_program(problem, chip=get_chip(chip or kernel.chip), tiling=found.tiling)
    return with_writer(found, program)


def golden(
    out: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="A new or empty folder.")],
    kernel: options.KernelUnlessProbe = None,
    size: options.Sizes = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    template: options.Template = None,
    scheduler: options.Scheduler = None,
    arithmetic: options.ArithmeticFields = None,
    file_format: Annotated[
        str, typer.Option("--format", metavar="NAME", help="bin or npy.")
    ] = "bin",
    probe: Annotated[
        bool,
        typer.Option(
            "--probe", help="Write the experiments that tell a chip's arithmetic instead."
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> Answer:
    """Write inputs and expected outputs that test your kernel.

    Run your kernel on each case's input folder, save its results in the case's output folder,
    and pass the whole folder to npu-model diagnose.

    \b
    Examples:
      npu-model golden gdr --size tokens=512,heads=4 --out cases
      npu-model golden softmax --size shape=8,4000,32 --size dtype=bfloat16 --out cases --format npy
      npu-model golden --probe --out probe
    """
    kernel_options = size, chip, tiling, template, scheduler, arithmetic
    if probe == (kernel is not None) or (probe and any(kernel_options)):
        raise ValueError("give a KERNEL, or --probe with only --out and --format")
    from npu_model.cli.job import TilingOptions, prepare, with_overrides
    from npu_model.golden import write_cases, write_probe
    from npu_model.golden.manifest import FORMATS, MANIFEST
    from npu_model.numerics import EXACT
    from npu_model.testing import cases

    one_of("--format", file_format, FORMATS)
    notes: list[str]
    if kernel is None:
        name, entries, notes = None, write_probe(out, file_format=file_format), []
    else:
        job = prepare(kernel, chip, sizes=size)
        asked = TilingOptions(tiling or (), template, scheduler)
        listed = cases(
            job.kernel,
            job.problem,
            tiling_for=lambda problem: asked.only(job.kernel, problem, job.chip),
            arithmetic=with_overrides("--arithmetic", arithmetic, EXACT),
        )
        name, notes = job.kernel.name, job.notes if size else []
        entries = write_cases(out, listed, file_format=file_format)
    command = shlex.join(["npu-model", "diagnose", kernel or "--probe", str(out)])
    rows = [(case, fields_text(x.get("arguments", {})), x["covers"]) for case, x in entries.items()]
    names = ", ".join(f"{each}.{file_format}" for each in next(iter(entries.values()))["outputs"])
    header = ("case", "launch with", "what")
    sections = [
        Section(f"Wrote {len(entries)} cases to {out}", header, rows, wraps=True),
        Section(f"Each case's sizes, types and shapes are in {out / MANIFEST}."),
        Section(f"Save your results in each CASE/output as {names}. Then run: {command}"),
    ]
    data = {"kernel": name, "folder": out, "cases": entries}
    return answer(render(sections), lambda: data, as_json=as_json, notes=notes)


def _text_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def compare(
    actual: Annotated[str, typer.Argument(metavar="ACTUAL", help="The kernel's output.")],
    golden: Annotated[str, typer.Argument(metavar="GOLDEN", help="The right answer.")],
    benchmark: Annotated[
        str | None, _text_option("FILE", "Another implementation in the kernel's precision.")
    ] = None,
    dtype: Annotated[
        str | None, _text_option("TYPE", "The type in a raw file, such as float16 or bf16.")
    ] = None,
    golden_dtype: Annotated[
        str | None, _text_option("TYPE", "The type in a raw GOLDEN, if it is not --dtype.")
    ] = None,
    shape: Annotated[
        str | None, _text_option("SIZES", "Such as 64,16,128. By default the other file's.")
    ] = None,
    layout: Annotated[str, _text_option("NAME", "ACTUAL's layout: ND, NZ or NZ8.")] = "ND",
    row_pitch: Annotated[
        int | None, _text_option("VALUES", "The length of ACTUAL's rows with their padding.")
    ] = None,
    standard: Annotated[
        list[str] | None, _text_option("NAME", "Judge by this standard. It may be repeated.")
    ] = None,
    all_standards: AllStandards = False,
    as_json: options.AsJson = False,
) -> Answer:
    """Compare two arrays, in ulps and by the vendor's standards.

    Files may be .bin, .npy, .npz, .safetensors, .pt or DumpTensor text. FILE:NAME picks one
    array of several. The exit code is 1 if the vendor's default standard fails, or if the
    normalised rms error (NRMSE) is over 2%.

    \b
    Examples:
      npu-model compare output.bin golden.npy --dtype float16
      npu-model compare kernel.log:desc_7 stages.npz:decay --standard cosine
    """
    from npu_model.compare import report
    from npu_model.dumps.loading import one_source, read_alike

    sizes = None if shape is None else _sizes(shape)
    files = {"actual": actual, "golden": golden} | ({"benchmark": benchmark} if benchmark else {})
    sources = {role: one_source(text) for role, text in files.items()}
    types = {"actual": dtype, "golden": golden_dtype or dtype, "benchmark": dtype}
    arrays, notes = read_alike(sources, types, sizes, {"actual": (layout, row_pitch)})
    result = report(**arrays)
    asked = [
        one_of("--standard", n.lower().replace("-", "_"), result.standards) for n in standard or ()
    ]
    passed, reason = _decide(result, asked)
    data = {"passed": passed, "reason": reason, **result.to_dict()}
    shown = list(result.standards) if all_standards else asked
    text = render([Section(reason), *result._details(shown)])
    return answer(text, lambda: data, as_json=as_json, notes=notes, is_finding=not passed)


def _sizes(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[,x\s]+", text.strip("()[], "))
    if not all(re.fullmatch(r"-1|0|[1-9][0-9]*", size) for size in sizes):
        raise ValueError(f"--shape must be sizes with commas, such as 64,16,128; got {text!r}")
    return tuple(map(int, sizes))


def _decide(result: "Comparison", asked: list[str]) -> tuple[bool, str]:
    """Whether the comparison passes, and a sentence that says by which rule."""
    from npu_model.compare.standards import default_standard

    verdicts = result.standards
    for name in asked:
        if verdicts[name].passed is None:
            raise ValueError(f"--standard {name} does not apply: {verdicts[name].detail}")
    names = asked or default_standard(verdicts)
    if not names and result.dtype.startswith("float8"):
        passed = not result.non_finite and result.max_ulp <= 1
        words = "Passes: every value is" if passed else "Fails: some values are not"
        return passed, f"{words} within one ulp. No vendor standard is modelled for {result.dtype}."
    if not names:
        raise ValueError(
            f"no standard applies to {result.dtype} against {result.golden_dtype}; give --dtype"
        )
    if failed := [name for name in names if not verdicts[name].passed]:
        return False, f"Fails {', '.join(failed)}."
    if not asked and result.nrmse > _GROSS_NRMSE and result.max_ulp > 1:
        return False, f"Passes {names[0]}, but its NRMSE is over {_GROSS_NRMSE:.0%}."
    return True, f"Passes {', '.join(names)}."


def self_check(as_json: options.AsJson = False) -> Answer:
    """Test whether this JAX backend keeps exact results' bits.

    Exit 1 if it does not.

    \b
    Example:
      npu-model self-check
    """
    from npu_model import numerics

    output.announce_slow_compiles()
    result = numerics.self_check()
    return answer(result, result.to_dict, as_json=as_json, is_finding=not result.ok)
