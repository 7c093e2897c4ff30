"""Checksummed lines in and out. Bytes only: nothing here knows of evals.

Invariants:
- A sequence file has one writer. It is never reopened for writing, truncated or rewritten.
- A line is returned only if its checksum holds. Damage costs the lines it touched.
- Bytes after the last whole line are a torn tail, which is normal after a crash. Anything
  else that is not a whole line is damage.
- After one failed write or sync, a writer accepts and acknowledges nothing more.
"""
