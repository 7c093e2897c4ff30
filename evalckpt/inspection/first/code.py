"""The former place of `bytecode_hash`, which `source` imports."""

from evalckpt.inspection.bytecode import bytecode_hash as bytecode_hash
