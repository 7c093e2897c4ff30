"""The chunks of a run's datasets, by name."""

from evalckpt.log.files import Files
from evalckpt.records import schema
from evalckpt.records.schema import Chunk
from evalckpt.store.examples import ExampleId
from evalckpt.store.ids import decode_ids


class Chunks:
    """Those that are not kept in memory are read from the log when they are asked for."""

    def __init__(self, files: Files, keeps: bool) -> None:
        self.places: dict[str, tuple[int, int]] = {}  # each one's position and size
        self._files = files
        self._keeps = keeps
        self._kept: dict[str, Chunk] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def add(self, chunk: Chunk, position: int) -> None:
        if chunk.id not in self.places:
            examples = schema.decode_chunk(chunk.examples)
            size = len(examples.keys)
            if not size == len(examples.hashes) == len(examples.wholes or examples.keys):
                raise ValueError("its lists differ in length")
            self.places[chunk.id] = position, size
            if self._keeps or not position:
                self._kept[chunk.id] = chunk

    def record(self, name: str) -> Chunk:
        chunk: Chunk = self._kept.get(name) or schema.decode_head(
            self._files.lines([self.places[name][0]], may_be_kept=True)[0]
        )
        return chunk

    def ids(self, name: str) -> list[ExampleId]:
        """None at all if the chunk is lost."""
        return decode_ids(self.record(name).examples) if name in self.places else []
