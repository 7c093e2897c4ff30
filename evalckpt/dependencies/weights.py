"""Hashes a sample of a model's weights, from torch's tensors or from files.

A sample is some stretches of neighbouring values, spread evenly over each tensor or file. Training
changes nearly every value, so the sample shows it. An edit to a few rows may be missed.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from hashlib import sha256
from typing import Any, NamedTuple

from evalckpt.dependencies.file_hashes import open_untracked
from evalckpt.dependencies.members import ABSENT, bases_of, inherited, is_from
from evalckpt.records.encoding import digest

_STRETCHES, _STRETCH_LENGTH = 32, 64  # for each tensor
_READS, _FEWEST_READS, _READ_BYTES = 4096, 64, 4096  # the reads are shared among a model's files
_SMALL_FILE = 32 << 20  # A file up to this size, such as a vocabulary, is read whole.
_MODEL_FILE = re.compile(
    r"(?!optimizer|scheduler|training_args|rng_state).*\.(safetensors|bin|gguf|pth?|model|jinja)"
    r"|(.*config|tokenizer|vocab|params|tekken|chat_template)\.json|merges\.txt"
)
_FIRST_PART = re.compile(r"(.*)-00001(-of-(\d{5})\.gguf)")
# DeepSpeed and FSDP put these on a parameter of which each process has a different part.
_SHARD_MARKS = ("ds_id", "_is_flat_param", "_fsdp_flattened")


class Sample(NamedTuple):
    """What is known of some tensors."""

    values: str  # a hash
    dtypes: list[str]
    unread: list[str]  # the names of the tensors whose values are not in this process


def sample_tensors(tensors: Iterable[tuple[str, Any]]) -> Sample:
    """Sample named tensors, with one transfer from each device."""
    torch: Any = sys.modules["torch"]
    by_device: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
    dtypes, unread, hashes = set(), [], {}
    # A subclass of Tensor could otherwise run the user's code at each operation.
    with getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)():
        for name, tensor in tensors:
            dtypes.add(str(tensor.dtype))
            try:
                parts = [(part.shape, _sampled(torch, part)) for part in _dense(torch, tensor)]
            except Exception:  # Each kind of tensor refuses with an error of its own.
                unread.append(name)
                continue
            for number, (shape, sample) in enumerate(parts):
                by_device[sample.device].append((f"{name} {number} {list(shape)}", sample))
        for samples in by_device.values():
            joined = torch.cat([sample for _, sample in samples]).cpu()
            pieces = joined.split([len(sample) for _, sample in samples])
            for (name, _), piece in zip(samples, pieces, strict=True):
                hashes[name] = sha256(bytes(piece.tolist())).hexdigest()
    return Sample(digest(hashes), sorted(dtypes), sorted(unread))


def _dense(torch: Any, tensor: Any) -> Iterator[Any]:
    """Yield the ordinary tensors that hold a tensor's values. Raises if there are none here."""
    kind = type(tensor)
    is_sharded = kind.__name__ == "DTensor" or any(mark in vars(tensor) for mark in _SHARD_MARKS)
    if is_sharded or tensor.is_meta:
        raise LookupError
    if inherited(bases_of(kind), "__tensor_flatten__") is not ABSENT:  # as torchao's are
        for inner in vars(tensor).values():
            if is_from(type(inner), "torch", "Tensor"):
                yield from _dense(torch, inner)
    elif tensor.is_quantized:
        yield torch.dequantize(tensor)
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        yield from (entries.indices(), entries.values().detach())
    else:
        yield torch.Tensor.detach(tensor)


def _sampled(torch: Any, tensor: Any) -> Any:
    """Return the bytes of the sample, as a tensor on the same device."""
    if (size := tensor.numel()) > _STRETCHES * _STRETCH_LENGTH:
        gap = (size - _STRETCH_LENGTH) // (_STRETCHES - 1)
        if tensor.is_contiguous():
            tensor = tensor.as_strided((_STRETCHES, _STRETCH_LENGTH), (gap, 1))
        else:  # Flattening would copy the whole tensor, for which the device may have no room.
            starts = torch.arange(_STRETCHES, device=tensor.device) * gap
            places = starts[:, None] + torch.arange(_STRETCH_LENGTH, device=tensor.device)
            index = []
            for length in reversed(tensor.shape):
                index.append(places % length)
                places = places // length
            tensor = tensor[tuple(reversed(index))]
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def sample_files(path: str) -> str | None:
    """Hash a model's file, or those in its folder, without their names. None if there are none."""
    if os.path.isdir(path):
        names = filter(_MODEL_FILE.fullmatch, sorted(os.listdir(path)))
        paths = [os.path.join(path, name) for name in names]
    elif split := _FIRST_PART.fullmatch(path):
        paths = [f"{split[1]}-{n + 1:05}{split[2]}" for n in range(int(split[3]))]
    else:
        paths = [path]
    if not (paths := list(filter(os.path.isfile, paths))):
        return None
    reads = max(_FEWEST_READS, _READS // len(paths))
    return digest([_sample_file(one, reads) for one in paths])


def _sample_file(path: str, reads: int) -> str:
    with open_untracked(path) as file:
        size = os.fstat(file.fileno()).st_size
        content = sha256(b"%d:" % size)
        if size <= _SMALL_FILE:
            content.update(file.read())
        else:
            for number in range(reads):
                file.seek((size - _READ_BYTES) * number // (reads - 1))
                content.update(file.read(_READ_BYTES))
    return content.hexdigest()
