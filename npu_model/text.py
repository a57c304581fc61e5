"""Turns the bytes of a user's text file into text."""

from typing import NamedTuple

import charset_normalizer

# Unicode, and the code pages in which Chinese and Western versions of Windows save text. A few
# labels are too little evidence to choose among all code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252", "latin_1"]


class Text(NamedTuple):
    """`guessed` names the code page if the file is not Unicode and no encoding was given."""

    content: str
    guessed: str = ""


def decode(data: bytes, encoding: str | None = None) -> Text:
    """`data` in the given encoding, or else in the one that charset-normalizer finds."""
    if encoding is not None:
        try:
            return Text(data.decode(encoding))
        except LookupError:
            raise ValueError(
                f"encoding must be a name such as utf-8, gbk or cp1252; got {encoding!r}"
            ) from None
        except UnicodeError as error:
            raise ValueError(f"it is not {encoding} text ({error})") from None
    # The default thresholds suit prose. They take digits and punctuation for noise, and English
    # column names for evidence against Chinese labels.
    matches = charset_normalizer.from_bytes(
        data, threshold=1, language_threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # The library's own ranking can put a code page above valid UTF-8, as it does for "déjà vu".
    match = max(matches, key=lambda each: each.encoding == "utf_8", default=None)
    if match is None:
        raise ValueError("it is not text, or is damaged or cut short; save it again as UTF-8")
    return Text(str(match), "" if match.encoding.startswith("utf") else match.encoding)


def ascii_part(data: bytes) -> str:
    """The ASCII characters of a log in any encoding, or in several. Other bytes become U+FFFD.

    UTF-16 and UTF-32 store an ASCII character as its own byte and zeros, so the zeros are dropped.
    """
    return data.replace(b"\0", b"").decode("ascii", errors="replace")
