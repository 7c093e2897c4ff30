"""Reads cells that a person has typed, or that a spreadsheet has saved again in its own way."""

import math
import re
import unicodedata

_YES = """yes y true t ja j wahr waar oui vrai si sí sì verdadero vero sim verdadeiro tak prawda ano
    pravda sant sann sand tosi kyllä igaz igen evet doğru да истина 是 はい 예 ✓ ✔ ✅ ☑ 👍"""
_NO = """no n false f nein falsch nee onwaar non faux falso não nao nie fałsz ne nepravda nej nei
    falskt falsk usann epätosi ei hamis nem hayır yanlış нет ложь 否 いいえ 아니오 ✗ ✘ ❌ 👎"""  # noqa: RUF001
_WORDS = {word.upper(): True for word in _YES.split()} | {w.upper(): False for w in _NO.split()}

BLANK_CELLS = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")  # in lower case
MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_LONGEST_CELL = 32_767  # Excel cuts off the rest.
_EXACT_DIGITS = 15  # A spreadsheet makes any further digits of a number 0.
_FEWEST_SHOWN_DIGITS = 6  # A spreadsheet saves a long number as it shows it, as in 1.23457E+11.
# Windows reads the five bytes that its code page leaves unassigned as control characters.
_UNASSIGNED = {0xDC00 + byte: byte for byte in (0x81, 0x8D, 0x8F, 0x90, 0x9D)}


def as_yes_or_no(cell: str) -> bool | None:
    """Read yes or no, or TRUE or FALSE as the spreadsheets of several languages spell them."""
    return _WORDS.get(_plain(cell).rstrip("\ufe0f").upper())


def as_decimal(cell: str) -> float | None:
    """Read a finite number with a decimal point or a decimal comma."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.inf
    return value if math.isfinite(value) else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).strip()


def _is_same_number(written: str, cell: str) -> bool:
    exact, shown = as_decimal(written), as_decimal(cell)
    if exact is None or shown is None:
        return False
    if written.replace(",", ".") == cell.replace(",", "."):
        return True
    if MAYBE_THOUSANDS.fullmatch(written) or MAYBE_THOUSANDS.fullmatch(cell):
        return written.replace(",", "") == cell.replace(",", "")
    mantissa, exponent, _ = cell.lower().partition("e")
    digits = re.sub(r"\D", "", mantissa).lstrip("0")
    if len(digits.rstrip("0")) > _EXACT_DIGITS:
        return False
    # Whole numbers are exact. Others may have been rounded for display.
    is_rounded = bool(exponent) or (len(digits) >= _FEWEST_SHOWN_DIGITS and not shown.is_integer())
    kept = max(len(digits), _FEWEST_SHOWN_DIGITS) if is_rounded else _EXACT_DIGITS
    return f"{exact:.{kept}g}" == f"{shown:.{kept}g}"


def is_saved_as(written: str, cell: str) -> bool:
    """Whether a cell that held the text `written` may hold `cell` after a spreadsheet saved it."""
    forms = {written, written[:_LONGEST_CELL], written.removeprefix("'")}
    # A spreadsheet may save in Windows-1252, which lacks most letters, or read UTF-8 as that.
    if any(map(str.isalnum, cell)):  # Question marks alone could stand for any text.
        forms.add(written.encode("cp1252", "replace").decode("cp1252"))
    forms.add(written.encode().decode("cp1252", "surrogateescape").translate(_UNASSIGNED))
    if _plain(cell) in map(_plain, forms):
        return True
    if (word := _plain(written).lower()) in ("true", "false"):
        return as_yes_or_no(cell) is (word == "true") and len(cell) > 3
    return _is_same_number(written.strip(), cell.strip())
