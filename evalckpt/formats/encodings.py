"""Decodes a user's text file, guessing its encoding unless the user names one."""

from evalckpt.errors import BadInput
from evalckpt.text import keyword, warn

# In order of preference. With no such list, charset-normalizer misreads short Windows-1252 files.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]
# The library's "mess" score is high for formulas, but higher still for UTF-16 misread as UTF-8.
_MAX_MESS = 1.5


def _encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    fits = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=_MAX_MESS, preemptive_behaviour=False
    )
    ranks = {fit.encoding: min(_ENCODINGS.index(fit.encoding), 4) for fit in fits}
    return min(ranks, key=ranks.__getitem__, default="utf_8").replace("_", "-")


def decode_text(data: bytes, label: str, encoding: str | None) -> str:
    is_guess, encoding = not encoding, encoding or _encoding_of(data)
    if is_guess and encoding == "cp1252":
        if data.decode("utf-8", "ignore").isascii():
            warn(
                f"{label} is not UTF-8, and was read as Windows-1252. If its accents look wrong, "
                f"name its encoding with {keyword('encoding')}."
            )
        else:  # One bad byte in a UTF-8 file must not turn all its other accents to gibberish.
            encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise BadInput(f"There is no text encoding {encoding!r:.60}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadInput(
            f"{label}, line {line} is not {encoding} text. Save the file as UTF-8, or name its "
            f"encoding with {keyword('encoding')}."
        ) from None
    return text.lstrip("\ufeff").removesuffix("\x1a")  # Old Windows tools append Ctrl-Z.
