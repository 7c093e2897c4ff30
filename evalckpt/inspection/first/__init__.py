"""Only passes on `bytecode_hash`."""
