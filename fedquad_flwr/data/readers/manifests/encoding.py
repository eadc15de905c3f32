"""A table's bytes as text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from fedquad_flwr.data.dataset import canonical, some
from fedquad_flwr.errors import FedQuadError

# What spreadsheets save as Windows, Macintosh and MS-DOS text. A few words seldom tell code pages
# apart, so the Western ones, which most such files use, count double.
WESTERN = ("cp1252", "mac-roman", "cp850")
WINDOWS = ("cp874", "cp932", "cp949", "gb18030", "big5", *(f"cp125{n}" for n in "01345678"))
CODE_PAGES = (*WESTERN, *WINDOWS, "cp437", "cp852", "cp866", "mac-latin2", "mac-cyrillic")
MOST_WORDS = 2000


def decode_text(content: bytes, names_on_disk: Callable[[], str]) -> tuple[str, list[str]]:
    """The text, and a note if its encoding had to be inferred."""
    unicode = json.detect_encoding(content)  # UTF-8, 16 or 32, with any byte-order mark
    try:
        return content.decode(unicode), []
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    import chardet

    # Only the words with accents are evidence. No code page uses a byte under 0x40 in a letter.
    accented = (w[0] for w in re.finditer(rb"[\x40-\xff]+", content) if not w[0].isascii())
    words = list(dict.fromkeys(accented))[:MOST_WORDS]
    partly_utf8 = 2 * sum("\ufffd" not in word.decode(errors="replace") for word in words)
    if unicode == "utf-8" and partly_utf8 < len(words):
        sample = b" ".join([b"", *words, b""])
        on_disk = _words(canonical(names_on_disk()))

        def likelihood(guess: "chardet.DetectionDict") -> tuple[int, float]:
            seen = _words(sample.decode(str(guess["encoding"]), "replace")) & on_disk
            return len(seen), guess["confidence"] * (2 if guess["encoding"] in WESTERN else 1)

        guesses = chardet.detect_all(sample, True, include_encodings=CODE_PAGES, compat_names=False)
        best = max((each for each in guesses if each["encoding"]), key=likelihood, default=None)
        with suppress(UnicodeDecodeError):
            if best and (encoding := best["encoding"]):
                shown = some(sample.decode(encoding).split(), 5)
                note = f'Read as {encoding}, which gives {shown}. If wrong, save as "CSV UTF-8"'
                return content.decode(encoding), [note]
    raise FedQuadError(f'line {line} is damaged, or mixes encodings: save the file as "CSV UTF-8"')


def _words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W\d_]+", text.casefold()) if not word.isascii()}
