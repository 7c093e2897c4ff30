"""The random order of examples that `sample` and `until` work in."""

from hashlib import sha256

from evalckpt.records.schema import Key


def sample_rank(key: Key) -> bytes:
    """Sorting keys by this gives the sample order, which depends on nothing but the keys."""
    # The prefix makes the order independent of the shards, which also hash the key.
    text = f"sample:s{key}" if isinstance(key, str) else f"sample:i{key}"
    return sha256(text.encode("utf-8", "surrogatepass")).digest()
