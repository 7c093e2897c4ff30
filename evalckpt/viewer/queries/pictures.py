"""The images of the examples that pages have shown."""

from collections import OrderedDict
from hashlib import sha256

from evalckpt.analysis.report.images import ImageStore

_MOST_BYTES = 64 << 20
_MOST_OWNERS = 100_000


class Pictures(ImageStore):
    """Numbers images by their content, and keeps the latest in memory.

    An image that was dropped can be read again, as `owners` has the key of an example that has it.
    """

    def __init__(self) -> None:
        self.size = 0
        self.owner = ""  # the key of the example that is being presented
        self.owners: OrderedDict[str, str] = OrderedDict()
        self.files: OrderedDict[str, bytes] = OrderedDict()

    def add(self, data: bytes) -> int:
        number = int.from_bytes(sha256(data).digest()[:6], "big")  # JavaScript holds this exactly.
        name = str(number)
        self.size += len(data) - len(self.files.pop(name, b""))
        self.files[name], self.owners[name] = data, self.owner
        self.owners.move_to_end(name)
        return number

    def trim(self) -> None:
        """Drop the images that were added longest ago, until the rest fit."""
        while self.size > _MOST_BYTES:
            self.size -= len(self.files.popitem(last=False)[1])
        while len(self.owners) > _MOST_OWNERS:
            self.owners.popitem(last=False)
