from pathlib import Path

SHOTS = [("1 + 1", "2"), ("2 + 2", "4")]


def build(question):
    rules = (Path(__file__).parent / "templates" / "rules.txt").read_text()
    return rules + "".join(f"{q} = {a}; " for q, a in SHOTS) + question
