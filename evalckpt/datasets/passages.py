"""Turns passages that each hold a list of questions into one row for each question."""

from typing import Any

from evalckpt.datasets.cells import parse_cell
from evalckpt.errors import BadInput

Row = dict[str, Any]

_PASSAGES = ("passage", "paragraph", "paragraphs", "context", "story", "article", "text")
_LISTS = ("qa_pairs", "qas", "questions", "problems")
_QUESTIONS = ("question", "query", "input_text")
_IDS = ("id", "idx")


def _as_columns(answers: list[Any]) -> dict[str, list[Any]]:
    return {name: [one[name] for one in answers] for name in ("text", "answer_start")}


def squad_questions(articles: list[Any], label: str) -> list[Any] | None:
    """Flatten SQuAD's articles as Hugging Face does, or return None if they are something else."""
    try:
        paragraphs = [(one, paragraph) for one in articles for paragraph in one["paragraphs"]]
        questions = [(*above, asked) for above in paragraphs for asked in above[1]["qas"]]
    except (TypeError, KeyError):
        return None
    try:
        return [
            {name: member for name, member in article.items() if name != "paragraphs"}
            | {name: member for name, member in paragraph.items() if name != "qas"}
            | asked
            | {"answers": _as_columns(asked.get("answers", []))}
            for article, paragraph, asked in questions
        ] or None
    except (TypeError, KeyError, AttributeError):
        raise BadInput(
            f"{label} is laid out like SQuAD, but a question or an answer is not."
        ) from None


def _records(value: Any) -> list[Any] | None:
    """Return a list's items. Hugging Face stores a list of records as a dict of columns."""
    value = parse_cell(value)
    columns = list(value.values()) if type(value) is dict else []
    if columns and all(type(c) is list and len(c) == len(columns[0]) for c in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return value if type(value) is list else None


def _unnested(row: Row) -> Row:
    """Move the members of a passage that holds its own questions, as MultiRC's does, to the top."""
    for name in row.keys() & _PASSAGES:
        if type(inner := row[name]) is dict and "text" in inner and inner.keys() & _LISTS:
            return row | {name if n == "text" else n: member for n, member in inner.items()}
    return row


def _as_question(asked: Any) -> Row | None:
    if type(asked) is str:
        return {"question": asked}
    if type(asked) is not dict or not asked.keys() & _QUESTIONS:
        return None
    return asked if "question" in asked else _renamed(asked, {"input_text": "question"})


def _renamed(row: Row, names: dict[str, str]) -> Row:
    return {names.get(name, name): member for name, member in row.items()}


def _take_parallel_lists(passage: Row, questions: list[Row]) -> None:
    """Move lists that have an item for each question, as RACE's have, to the questions."""
    for name, own in (("answers", "answer"), ("options", "options"), ("choices", "choices")):
        items = _records(passage.get(name))
        if items is None or len(items) != len(questions):
            continue
        if name == "answers" or all(type(item) is list for item in items):
            del passage[name]
            for question, item in zip(questions, items, strict=True):
                question.setdefault(own, item)


def _answer_text(answer: Any) -> str:
    """Return the text of an answer of CoQA or DROP, or "" for any other value."""
    if type(answer) is not dict:
        return ""
    if "input_text" in answer:
        return str(answer["input_text"])
    date, spans = answer.get("date"), answer.get("spans")
    if type(date) is not dict or type(spans) is not list:
        return ""
    day = " ".join(str(date[part]) for part in ("day", "month", "year") if date.get(part))
    number = answer.get("number")
    return str(number) if number not in (None, "") else ", ".join(map(str, spans)) or day


def _add_answer_texts(passage: Row, questions: list[Row]) -> None:
    """Add `answers` to each question of DROP and CoQA, and the earlier turns to CoQA's."""
    others = passage.get("additional_answers")
    annotators = [_records(one) or [] for one in others.values()] if type(others) is dict else []
    if annotators:
        del passage["additional_answers"]
    history: list[Row] = []
    for number, question in enumerate(questions):
        answer = question.get("answer")
        if more := [one[number] for one in annotators if number < len(one)]:
            question["additional_answers"] = more
        given = [answer, *more, *(_records(question.get("validated_answers")) or ())]
        if texts := list(dict.fromkeys(filter(None, map(_answer_text, given)))):
            question.setdefault("answers", texts)
        if type(answer) is dict and "input_text" in answer:
            question.setdefault("history", history[:])
            history.append({"question": question.get("question"), "answer": answer["input_text"]})


def _joined(passage: Row, question: Row, number: int) -> Row:
    """Return a question with its passage's fields. No question takes its passage's id."""
    shared = passage.keys() & {*question, *_IDS}
    row = _renamed(passage, {name: f"passage_{name}" for name in shared}) | question
    return row | {n: f"{passage[n]}-{number}" for n in _IDS if n in passage and n not in question}


def questions_of(row: Any) -> list[Row] | None:
    """Return a row for each question of a passage, or None if the row is not such a passage."""
    if type(row) is not dict or row.keys() & _QUESTIONS or not row.keys() & _PASSAGES:
        return None
    passage = dict(_unnested(row))
    lists = [name for name in _LISTS if name in passage]
    if len(lists) != 1 or (items := _records(passage.pop(lists[0]))) is None:
        return None
    if lists == ["problems"] and any(type(item) is str for item in items):
        return None  # These are as likely to be a patient's or a program's problems.
    questions = [dict(question) for question in map(_as_question, items) if question]
    if len(questions) < len(items):
        return None
    _take_parallel_lists(passage, questions)
    _add_answer_texts(passage, questions)
    return [_joined(passage, question, number) for number, question in enumerate(questions, 1)]
