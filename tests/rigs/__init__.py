"""What the tests stand on: small evals, real processes, damaged files, a disk that fails."""
