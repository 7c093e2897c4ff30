"""Usage: requirements.py [--lowest]. Prints the dependencies that pyproject.toml names.

With --lowest they are those of every extra too, each held at the lowest version that it allows.
"""

import re
import sys
from pathlib import Path

text = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
last = "\ntest = " if "--lowest" in sys.argv else "\n[project.optional-dependencies]"
found = {}  # An extra may ask for a later version than the package itself does.
for requirement in re.findall(r'"(.+?)"', text.split("\ndependencies = ")[1].split(last)[0]):
    name, semicolon, condition = requirement.partition(";")
    if "--lowest" in sys.argv:  # A constraint may name no extra.
        name = re.sub(r"\[.*\]", "", name).replace(">=", "==")
    found[name.partition("=")[0]] = name + semicolon + condition
print(*found.values(), sep="\n")
