"""Usage: requirements.py [--lowest] [EXTRA...]. Prints dependencies that pyproject.toml names.

They are the package's own, and those of the extras. With --lowest, each is held at the lowest
version that it allows.
"""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:] if name != "--lowest"]
found = {}  # An extra may ask for a later version than the package itself does.
for requirement in (one for some in (project["dependencies"], *extras) for one in some):
    name, semicolon, condition = requirement.partition(";")
    spelled = name.replace(">=", "==") if "--lowest" in sys.argv else name
    found[name.partition(">")[0]] = spelled + semicolon + condition
print(*found.values(), sep="\n")
