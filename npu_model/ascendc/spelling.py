"""Puts messages that are written for the tile language into AscendC."""

import dataclasses
import re
from collections.abc import Mapping

from npu_model.sim.hazards.findings import Hazard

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
