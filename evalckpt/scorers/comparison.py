"""Compares two formulas with math-verify. Only the child processes of `equality` import this.

By itself, math-verify treats all tiny numbers as equal, drops a number's base, mistakes some
variables for units, and does not read `6.1e24`. Each of those is corrected here.
"""

import faulthandler
import json
import logging
import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

from evalckpt.scorers.numbers import SCALES

_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?)0*(\d{1,3})(?![\w.^])")
_SCALE = re.compile(rf"(?<=\d)[ \\,]{{0,3}}(?:\\text\{{ ?)?({'|'.join(SCALES)})(?:[ a-z]*\}})?")
_BASE = re.compile(r"(?<![A-Za-z\\\d])\d[\dA-F.]*\}?_\{? ?(\d+)")
_UNITS = "cm|mm|km|dm|kg|gm|ft|lb|hr|yr|ml|cc|st|nd|rd|th"
_ENDS_IN_VARIABLE = re.compile(rf"(?<![A-Za-z\\])(?!(?:{_UNITS})\s*\Z)[A-Za-z]{{1,2}}\s*\Z")
_NUMBER_AND_UNIT = re.compile(r"([-\d.,]+) +[mgsh]")
_OR = re.compile(r"(?<!\{) or ")
_SMALL_TOLERANCE = 1e-4  # relative, for a decimal below 1, which must also agree to six places
_FLOAT_TOLERANCE = 1e-12  # relative, for the rounding errors of floats of any size
_EXACT_TOLERANCE = 1e-40
_DIGITS = 50

_library_numeric_eq = grader.sympy_numeric_eq


def _size_and_difference(a: Any, b: Any) -> tuple[Any, Any] | None:
    """Return the larger size of two expressions, and their difference relative to it.

    Variables get arbitrary values. Returns None if the two cannot be evaluated.
    """
    with suppress(Exception):  # sympy raises errors of every kind.
        symbols = sorted(a.free_symbols | b.free_symbols, key=str)
        values = {symbol: sympy.Rational(11 + 4 * n, 7) for n, symbol in enumerate(symbols)}
        x, y = (side.doit().evalf(_DIGITS, subs=values) for side in (a, b))
        size = max(abs(x), abs(y))
        if size.is_Float and size:
            return size, abs(x - y) / size
    return None


def _numeric_eq(a: Any, b: Any, *precisions: Any) -> bool:
    """Stands in for math-verify's comparison of numbers, and compares by relative difference."""
    is_equal = bool(_library_numeric_eq(a, b, *precisions))
    if not (isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr)):
        return is_equal
    has_decimal = a.has(sympy.Float) or b.has(sympy.Float)
    may_be_rounded = has_decimal and a.is_number and b.is_number
    if not (is_equal or may_be_rounded) or not (measured := _size_and_difference(a, b)):
        return is_equal
    size, difference = measured
    if is_equal and size < 1:
        return bool(difference < (_SMALL_TOLERANCE if has_decimal else _EXACT_TOLERANCE))
    return is_equal or bool(difference < _FLOAT_TOLERANCE)


def _parsed(formula: str) -> Any:
    config = LatexExtractionConfig()
    if _ENDS_IN_VARIABLE.search(formula):
        keep_units = replace(config.normalization_config, units=False)
        config = replace(config, normalization_config=keep_units)
    forms = parse(rf"\boxed{{{_OR.sub(', ', formula)}}}", [config], parsing_timeout=None)
    return list(map(_result_of, forms))


def _result_of(form: Any) -> Any:
    """Reduce a calculation to its result, since to math-verify all true equations are equal."""
    return form.rhs if isinstance(form, sympy.Eq) and not form.free_symbols else form


def _readings(formula: str) -> list[str]:
    """Return what a formula may mean: `2e-1` is a fifth, but may also contain Euler's number."""
    formula = _SCALE.sub(lambda word: rf" \times 10^{{{SCALES[word[1]]}}}", formula)
    as_power = _E_NOTATION.sub(r"\1 \\times 10^{\2\3}", formula).replace("^{+", "^{")
    may_be_euler = re.search(r"(?<![\d.])\d+e[-+]\d(?!\d)", formula)
    return [as_power, formula] if may_be_euler else [as_power]


def is_equal(target: str, answer: str) -> bool:
    bases = [_BASE.findall(formula) for formula in (target, answer)]
    if all(bases) and bases[0] != bases[1]:
        return False
    if not _ENDS_IN_VARIABLE.search(target) and (measure := _NUMBER_AND_UNIT.fullmatch(answer)):
        answer = measure[1]
    pairs = ((a, b) for a in _readings(target) for b in _readings(answer))
    if any(verify(_parsed(a), _parsed(b), timeout_seconds=None) for a, b in pairs):
        return True
    forms = _OR.split(answer)  # as in "1/2 or 0.5"
    return len(forms) > 1 and all(is_equal(target, form) for form in forms)


def serve() -> None:
    """Answer each line of stdin, and end the process if a comparison takes too long."""
    logging.disable()
    grader.sympy_numeric_eq = _numeric_eq
    replies, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(is_equal(r"\frac{1}{2}", "0.5")), file=replies, flush=True)
    for line in sys.stdin:
        seconds, target, answer = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        print(json.dumps(is_equal(target, answer)), file=replies, flush=True)
        faulthandler.cancel_dump_traceback_later()
