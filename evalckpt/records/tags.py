"""Converts types that JSON lacks to a tag and simpler values, and back."""

import collections
import datetime as dt
import pathlib
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from evalckpt.errors import BadInput
from evalckpt.extras import require

T = TypeVar("T")


class Form(NamedTuple):
    """How one type is stored: `reduce` gives simpler values, and `rebuild` reverses that."""

    tag: str
    reduce: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _moment(value: dt.datetime | dt.time) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _from_moment(kind: type[dt.datetime] | type[dt.time], parts: list[Any]) -> Any:
    import zoneinfo

    text, zone, fold = parts
    value = kind.fromisoformat(text).replace(fold=fold)
    try:
        return value.replace(tzinfo=zoneinfo.ZoneInfo(zone)) if zone else value
    except zoneinfo.ZoneInfoNotFoundError:
        return value  # The UTC offset in the text still gives the right instant.


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


def _factory_name(value: "collections.defaultdict[Any, Any]") -> str | None:
    return next((n for n, kind in _FACTORIES.items() if kind is value.default_factory), None)


def _array(value: Any) -> list[Any]:
    if value.dtype.hasobject:
        return ["O", list(value.shape), value.ravel().tolist()]
    dtype = value.dtype.descr if value.dtype.names else value.dtype.str
    return [dtype, list(value.shape), value.tobytes()]


def _from_array(parts: list[Any]) -> Any:
    numpy = require("numpy", "Reading a saved array")
    dtype, shape, data = parts
    if isinstance(data, list):
        return numpy.fromiter(data, object, len(data)).reshape(shape)
    if not numpy.dtype(dtype).itemsize:  # the empty string as a scalar
        return numpy.zeros((), dtype)
    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _image(value: Any) -> list[Any]:
    palette = [value.palette.mode, value.getpalette(None)] if value.palette else None
    info = {k: v for k, v in value.info.items() if type(v) in (int, float, str, bytes)}
    return [value.mode, list(value.size), value.tobytes(), palette, info]


def _from_image(parts: list[Any]) -> Any:
    mode, (width, height), pixels, palette, info = parts
    if not 0 <= width * height <= 8 * len(pixels) or max(width, height) > 1 << 24:
        raise ValueError("the image's size does not fit its pixels")
    module = require("PIL.Image", "Reading a saved image", "pillow")
    image = module.frombytes(mode, (width, height), pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info.update(info)
    return image


def _from_timestamp(parts: list[Any]) -> Any:
    value = require("pandas", "Reading a saved timestamp").Timestamp(parts[0])
    return value.tz_convert(parts[1]) if parts[1] else value


def _from_span(parts: list[Any]) -> Any:
    return require("pandas", "Reading a saved time span").Timedelta(int(parts[0]), "ns")


def _url(value: Any) -> list[str]:
    return [type(value).__name__, str(value)]


def _from_url(parts: list[str]) -> Any:
    cls = vars(require("pydantic.networks", "Reading a saved URL")).get(parts[0])
    is_url = callable(cls) and parts[0].endswith(("Url", "Dsn"))  # classes only since pydantic 2.10
    return cls(parts[1]) if cls and is_url else parts[1]


def _symbolic(name: str) -> Callable[[Any], Any]:
    return lambda plain: getattr(require("pyglove", "Reading a pyglove value"), name)(plain)


def _fraction(parts: list[int]) -> Fraction:
    numerator, denominator = parts
    if min(numerator.bit_length(), denominator.bit_length()) > 1 << 16:
        raise ValueError("the fraction is too large")  # Reducing it takes quadratic time.
    return Fraction(numerator, denominator)


_FORMS: dict[type, Form] = {
    tuple: Form("tuple", list, tuple),
    set: Form("set", list, set),
    frozenset: Form("frozenset", list, frozenset),
    bytearray: Form("bytearray", bytes, lambda data: bytearray(memoryview(data))),
    complex: Form("complex", lambda v: [v.real, v.imag], lambda p: complex(*p)),
    range: Form("range", lambda v: [v.start, v.stop, v.step], lambda p: range(*p)),
    Decimal: Form("decimal", str, Decimal),
    Fraction: Form("fraction", lambda v: [v.numerator, v.denominator], _fraction),
    UUID: Form("uuid", str, UUID),
    dt.date: Form("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.datetime: Form("datetime", _moment, lambda p: _from_moment(dt.datetime, p)),
    dt.time: Form("time", _moment, lambda p: _from_moment(dt.time, p)),
    dt.timedelta: Form(
        "timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda p: dt.timedelta(*p)
    ),
    type(pathlib.Path()): Form("path", pathlib.Path.as_posix, pathlib.Path),
    pathlib.PurePosixPath: Form("posixpath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Form("windowspath", str, pathlib.PureWindowsPath),
    collections.OrderedDict: Form("ordereddict", _pairs, collections.OrderedDict),
    collections.Counter: Form("counter", dict, collections.Counter),
    collections.defaultdict: Form(
        "defaultdict",
        lambda v: [_factory_name(v), dict(v)],
        lambda p: collections.defaultdict(_FACTORIES.get(p[0]), p[1]),
    ),
    collections.deque: Form(
        "deque", lambda v: [list(v), v.maxlen], lambda p: collections.deque(*p)
    ),
}

# Each row has a module, a class, whether subclasses count, and the form. No module is imported:
# if a value of the class exists, the module is loaded already.
_LIBRARY_FORMS = (
    ("numpy", "ndarray", False, Form("array", _array, _from_array)),
    ("numpy", "generic", True, Form("scalar", _array, lambda p: _from_array(p)[()])),
    ("PIL.Image", "Image", True, Form("image", _image, _from_image)),
    ("pandas", "Timestamp", False, Form("timestamp", _moment, _from_timestamp)),
    ("pandas", "Timedelta", False, Form("span", lambda v: [v.value], _from_span)),
    ("pydantic.networks", "AnyUrl", True, Form("url", _url, _from_url)),
    ("pyglove", "Dict", False, Form("pg.dict", lambda v: dict(v.sym_items()), _symbolic("Dict"))),
    ("pyglove", "Ref", False, Form("pg.ref", lambda v: v.value, _symbolic("Ref"))),
    ("pyglove", "List", False, Form("pg.list", lambda v: list(v.sym_values()), _symbolic("List"))),
)

REBUILDERS = {f.tag: f.rebuild for f in [*_FORMS.values(), *(row[3] for row in _LIBRARY_FORMS)]}
REGISTERED = "type:"
_registered: dict[type, Form] = {}


def register_type(
    cls: type[T],
    encode: Callable[[T], Any],
    decode: Callable[[Any], T],
    *,
    name: str | None = None,
) -> None:
    """Teach evalckpt to store instances of `cls` and of its subclasses.

    `encode` turns an instance into any value that evalckpt can store, and `decode` turns that value
    back into an instance. `name` is stored with each value, and defaults to the name of the class.
    A program that reads the run without registering the type gets the value that `encode` returned.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise BadInput("register_type takes a class, an encode function and a decode function.")
    tag = REGISTERED + (name or cls.__qualname__)
    for other, form in _registered.items():
        # A notebook cell that runs again defines the same class again.
        same = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
        if form.tag == tag and not same:
            raise BadInput(f"{other!r} is registered under that name. Pass another name=.")
    _registered[cls] = Form(tag, encode, decode)
    REBUILDERS[tag] = decode


def form_of(kind: type) -> Form | None:
    if form := _FORMS.get(kind):
        return form
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
    for module, name, subclasses, form in _LIBRARY_FORMS:
        cls = getattr(sys.modules.get(module), name, None)
        if cls and (kind is cls or (subclasses and issubclass(kind, cls))):
            return form
    return None
