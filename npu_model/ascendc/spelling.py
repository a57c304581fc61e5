"""Puts messages and reports that are written for the tile language into AscendC."""

import dataclasses
import re
from collections.abc import Mapping

from npu_model.reports import Section
from npu_model.sim.hazards.findings import Hazard, Location
from npu_model.sim.timing.estimate import Estimate

_PHRASES = {
    r'flag\("(\w+)", "(\w+)"\) between them \(\w+\)': (
        r"SetFlag<HardEvent::\1_\2>(id) after the first call, and WaitFlag<HardEvent::\1_\2>(id) "
        "before the second"
    ),
    r'pipe_barrier\("(\w+)"\)': r"PipeBarrier<PIPE_\1>()",
    r"cross_core_set_flag on (\w+)": r"CrossCoreSetFlag<mode, PIPE_\1>(id)",
    r"; Builder\.core routes copies and flags by itself": "",
    r", or declare the tensor with input_output or zeroed=True": ", or fill it on the host first",
    r"declare an output that the host clears zeroed": "clear them on the host",
    r"; check\(\) (gives|lists) [\w ]+": "",
    r"\bunit_flag=": "unitFlag = ",
    r"cross-core flag \d{3,} \(mode 0\)": "the signal",
    r"\bevent_id\b": "event id",
    r"\bflag (\w+_\w+) (\d)": r"HardEvent::\1 with id \2",
}
# The tile language's names are the vendor's in snake case. These are those that messages suggest.
_SUGGESTED = re.compile(
    r"\b(?:sync_all|cross_core_\w+_flag|data_copy\w*|re?set_\w+|\w+_tensor|\w+_que|wait_flag"
    r"|mmad|fixpipe|init_soc_state|data_cache_clean_and_invalid)\b"
)


class _Location(Location):
    """The stages of AscendC source are its functions."""

    def __str__(self) -> str:
        return super().__str__().replace("(stage ", "(function ")


class _Estimate(Estimate):
    def sections(self, full: bool = False) -> list[Section]:
        return [
            section._replace(
                text=section.text.replace("by stage", "by function"),
                header=["function" if each == "stage" else each for each in section.header],
                rows=[list(map(_narrowed, row)) for row in section.rows],
            )
            for section in super().sections(full)
        ]


def _narrowed(cell: str) -> str:
    """A caller in the same file as its call needs only its line number."""
    file = cell.partition(" at ")[2].partition(":")[0]
    return cell.replace(f" from {file}:", " from ")


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def in_ascendc(text: str, names: Mapping[str, str]) -> str:
    """`names` has the author's name for each call that the text is about."""
    for pattern, replacement in _PHRASES.items():
        text = re.sub(pattern, replacement, text)
    for ours, theirs in names.items():
        # A name that is also a word, such as "add", is a call only at the start or after these.
        before = r"\b" if "_" in ours else r"(^|(?<=makes )|(?<= of )|(?<='s ))"
        text = re.sub(rf"{before}{ours}\b", theirs, text)
    return _SUGGESTED.sub(lambda found: camel_case(found[0]), text)


def respelt(hazard: Hazard, names: Mapping[tuple[str, str], str]) -> Hazard:
    """`names` has the author's name for a call by our name for it and its line."""
    own = [names.get((call.call, call.line)) or camel_case(call.call) for call in hazard.calls]
    calls = tuple(call._replace(call=name) for call, name in zip(hazard.calls, own, strict=True))
    known = {call.call: name for call, name in zip(hazard.calls, own, strict=True)}
    message, fix = in_ascendc(hazard.message, known), in_ascendc(hazard.fix, {})
    return dataclasses.replace(hazard, message=message, fix=fix, calls=calls)


def by_function(hazard: Hazard) -> Hazard:
    return dataclasses.replace(hazard, calls=tuple(map(_Location._make, hazard.calls)))


def respelt_estimate(estimate: Estimate, names: Mapping[tuple[str, str], str]) -> Estimate:
    """With the author's names for calls, and with functions where it would print stages."""
    path = tuple(
        step._replace(call=names.get((step.call, step.line)) or camel_case(step.call))
        for step in estimate.critical_path
    )
    fields = {field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate)}
    return dataclasses.replace(_Estimate(**fields), critical_path=path)
