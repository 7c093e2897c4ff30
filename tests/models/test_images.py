"""Images in a prompt are sent as images, and texts are not."""

import io
import json
import os
import shutil
from base64 import b64decode, b64encode
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random

import numpy
import pytest
from PIL import Image

import evalckpt
from evalckpt import BadInput, Chat
from evalckpt.cli.main import main
from tests.rigs.endpoint import reply
from tests.rigs.evals import snapshot

RED, BLUE = (255, 0, 0), (0, 0, 255)


def picture(colour=RED):
    return Image.new("RGB", (4, 3), colour)


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def saved(path, colour=RED):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encoded(picture(colour)))
    return str(path)


def seen(content):
    """The parts of a message: texts, the colours of images, and other URLs in a set."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content:
        url = part.get("image_url", {}).get("url", "")
        if url.startswith("data:"):
            image = Image.open(io.BytesIO(b64decode(url.partition(",")[2])))
            assert url.startswith(f"data:image/{image.format.lower()};base64,")
            assert image.format in ("PNG", "JPEG", "GIF", "WEBP")
            parts.append(image.convert("RGB").getpixel((0, 0)))
        else:
            parts.append({url} if url else part["text"])
    return parts


def filled(template, example, jinja=False):
    return seen(Chat("m", template, jinja=jinja).messages(example)[0]["content"])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("red.png")
    saved("blue.png", BLUE)


@pytest.fixture
def looking(provider):
    provider.answer = lambda body: reply(str(seen(body["messages"][-1]["content"])))
    return provider


PNG = encoded(picture())
BASE64 = b64encode(PNG).decode()
ANYWHERE = {
    "pil": picture(),
    "cmyk": picture().convert("CMYK"),
    "path": Path("red.png"),
    "bytes": PNG,
    "bmp": encoded(picture(), "BMP"),
    "record": {"bytes": PNG, "path": "blue.png"},
    "record of a path": {"bytes": None, "path": "red.png"},
    "data url": f"data:image/png;base64,{BASE64}",
    "list": [None, picture()],
    "column": numpy.array([{"bytes": PNG, "path": None}]),
}
IF_NAMED = {
    "name": "red.png",
    "base64": BASE64,
    "array": numpy.array(picture()),
    "names": ["red.png"],
    "cell": "['red.png']",
}


@pytest.mark.parametrize("kind", [*ANYWHERE, *IF_NAMED])
def test_an_image_of_any_kind_is_sent_at_its_place(kind):
    value, parts = (ANYWHERE | IF_NAMED)[kind], ["See ", RED, " Why?"]
    for name in ("image", "imgPath", "photo_2", *["x"] * (kind in ANYWHERE)):
        assert filled(f"See {{{name}}} Why?", {name: value}) == parts
        assert filled(f"See {{{{ {name} }}}} Why?", {name: value}, jinja=True) == parts
    assert filled("See {x:image} Why?", {"x": value}) == parts
    assert filled("See {{ x | image }} Why?", {"x": value}, jinja=True) == parts


ROW = {
    "images": ["red.png", "blue.png"],
    "pair": [picture(), picture(BLUE)],
    "page": {"figure": "blue.png", "title": "red.png"},
    "image_url": "https://example.invalid/cat",
    "image_2": None,
    "more_images": [],
    "stem": "red",
    "image": "red.png",
}


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("{images}{more_images}", [RED, BLUE]),
        ("{images[1]}\n{pair[0]} or", [BLUE, RED, " or"]),
        ("{page.title}{page.figure}", ["red.png", BLUE]),
        ("{pair:letters}", ["A. ", RED, "\nB. ", BLUE]),
        ("{image_url}", [{"https://example.invalid/cat"}]),
        ("{image:as_text}", "red.png"),
        ("{% for i in images %}{{ loop.index }}{{ i }}{% endfor %}", ["1", RED, "2", BLUE]),
        ("{{ images | join(' or ') }}{{ 'x' ~ pair[0] }}", [RED, " or ", BLUE, "x", RED]),
        ("{{ (stem ~ '.png') | image }}{{ ('./' ~ image) | image }}", [RED, RED]),
        ("{% if image_2 %}{{ image_2 }}{% endif %}{{ image_2 | image }}{{ pair[0].width }}", "4"),
        ("{% macro m(x) %}<{{ x }}>{% endmacro %}{{ m(page.figure) }}", ["<", BLUE, ">"]),
        ("{{ image | as_text }} {{ page.title }}", "red.png red.png"),
    ],
)
def test_several_images_and_images_inside_fields(template, parts):
    assert filled(template, ROW, jinja="{{" in template) == parts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, "red.png") for name in ("question", "file", "path", "image_caption", "answer")),
        ("image", "ubuntu:24.04"),
        ("image", "pyproject.toml"),
        ("question", BASE64),
        ("scan_url", "https://example.invalid/login"),
        ("frame_name", "red.png"),
        ("link", "https://example.invalid/cat.png"),
        ("question", "\ufffc0.0\ufffc"),
    ],
)
def test_a_text_stays_a_text(name, text):
    assert filled(f"{{{name}}}", {name: text}) == text
    assert filled(f"{{{{ {name} }}}}", {name: text}, jinja=True) == text


def test_a_path_that_is_sent_as_text_is_mentioned_once(path, looking, capsys):
    rows = [{"file": "red.png"}, {"file": "blue.png"}]
    evalckpt.evaluate(path, rows, Chat("m", "{file}", base_url=looking.url))
    assert looking.prompts() == ["red.png", "blue.png"]
    assert capsys.readouterr().err.count("write {file:image}") == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("gone.png", "no image at .*gone.png"),
        (Path("gone.png"), "no image at"),
        ({"bytes": None, "path": "gone.png"}, "no image at"),
        ("secret.png", "not PNG"),
        ("drawing.svg", "Convert it"),
        (b"not an image", "not PNG"),
        ({"bytes": b"not an image", "path": "red.png"}, "not PNG"),
        (None, "has no image"),
    ],
)
@pytest.mark.parametrize("jinja", [False, True])
def test_a_missing_image_is_an_error_before_any_call(path, looking, bad, cause, jinja):
    Path("secret.png").write_text("a password")
    Path("drawing.svg").write_text("<svg></svg>")
    chat = Chat("m", "{{ image }}" if jinja else "{image}", base_url=looking.url, jinja=jinja)
    with pytest.raises(BadInput, match=f"example 1 .*{cause}"):
        evalckpt.evaluate(
            path, [{"id": 0, "image": "red.png"}, {"id": 1, "image": bad}], chat, key="id"
        )
    assert not looking.requests


@pytest.mark.parametrize(
    "way", ["plain", "batch", "inside a task", pytest.param("process", marks=pytest.mark.slow)]
)
def test_an_edit_to_an_image_redoes_only_its_example(path, looking, way):
    rows = [{"id": n, "image": saved(name)} for n, name in enumerate(["a.png", "b/token.png"])]
    chat = Chat("m", "{image}", base_url=looking.url, batch=way == "batch")
    answer, calls = looking.answer, []
    looking.answer = lambda body: calls.append(body) or answer(body)

    def outputs(**keywords):
        task = (lambda row: chat(row).value) if way == "inside a task" else chat
        run = evalckpt.evaluate(path, rows, task, key="id", repeats=2, **keywords)
        return [result.output for result in run.results()]

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        keywords = {"executor": pool} if way == "process" else {}
        assert outputs(**keywords) == outputs() == [str([RED])] * 4 and len(calls) == 4
        saved("b/token.png", BLUE)
        assert outputs(**keywords) == [str([RED])] * 2 + [str([BLUE])] * 2 and len(calls) == 6


def test_an_image_is_stored_once_and_is_not_counted_as_text(path, endpoint):
    noise = Image.frombytes("RGB", (300, 300), Random(0).randbytes(270_000))
    noise.save("noise.png")
    endpoint.answer = lambda _: reply("Noise.")
    chat = Chat("m", "{id} {image}", base_url=endpoint.url)
    rows = [{"id": n, "image": "noise.png"} for n in range(5)]
    limits = {"budget": {"prompt_tokens": 100}, "rate": {"prompt_tokens": 60_000}}
    assert evalckpt.evaluate(path, rows, chat, repeats=2, **limits).counts.done == 10
    assert sum(map(len, snapshot(path).values())) < 1.2 * os.path.getsize("noise.png")


def test_an_edit_is_noticed_after_shards_are_merged(looking):
    rows = [{"id": n, "image": saved(f"{n}.png")} for n in range(4)]
    chat = Chat("m", "{image}", base_url=looking.url)
    for index in range(2):
        evalckpt.evaluate(f"part{index}", rows, chat, key="id", shard=(index, 2))
    assert main(["merge", "run", "part0", "part1"]) == 0 and len(looking.taken()) == 4
    saved("2.png", BLUE)
    assert evalckpt.evaluate("run", iter(rows), chat, key="id").counts.done == 4
    assert list(map(seen, looking.prompts())) == [[BLUE]]


def test_a_merge_with_an_older_copy_keeps_the_output_for_the_newer_image(looking):
    rows, chat = [{"image": saved("a.png")}], Chat("m", "{image}", base_url=looking.url)
    evalckpt.evaluate("run", rows, chat)
    shutil.copytree("run", "backup")
    saved("a.png", BLUE)
    evalckpt.evaluate("run", rows, chat)
    assert main(["merge", "joined", "backup", "run"]) == 0
    (result,) = evalckpt.evaluate("joined", rows, chat).values()
    assert result.output == str([BLUE]) and len(looking.requests) == 2


def test_a_conversation_may_hold_images(looking):
    part = {"type": "image_url", "image_url": {"url": picture(BLUE)}}
    message = {"role": "user", "content": ["Which?", Path("red.png"), "blue.png", part]}
    answer = Chat("m", base_url=looking.url).complete([message])
    assert answer["content"] == str(["Which?", RED, "blue.png", BLUE])


def command(looking, data, *flags, prompt="{q} {image}"):
    model = ["--model", "m", "--prompt", prompt, "--base-url", looking.url]
    return main(["run", "run", "--data", data, "--key", "q", *model, *flags])


def test_the_command_finds_images_beside_the_dataset_and_notices_another_folder(looking, capsys):
    for folder, colour in (("clean", RED), ("noisy", BLUE)):
        saved(f"{folder}/img/1.png", colour)
        saved(f"{folder}/img/2.png")
        Path(folder, "d.csv").write_text("q,image\nx,img/1.png\ny,img/2.png\n")
    assert command(looking, "clean/d.csv", "--dry-run") == 0
    assert f"x \n[image, {len(PNG)} bytes]" in capsys.readouterr().out
    for folder, sent in [
        ("clean", [["x ", RED], ["y ", RED]]),
        ("noisy", [["x ", BLUE]]),
        ("noisy", []),
        ("clean", [["x ", RED]]),
    ]:
        assert command(looking, f"{folder}/d.csv") == 0
        assert list(map(seen, looking.prompts())) == sent
    os.remove("clean/img/2.png")
    assert command(looking, "clean/d.csv") == 2
    assert "line 3 cannot fill the prompt. There is no image" in capsys.readouterr().err


def test_the_command_reads_images_from_parquet_and_shows_them_briefly(looking, capsys):
    import pyarrow.parquet

    rows = [{"q": "x", "image": {"bytes": PNG, "path": "gone.png"}}, {"q": "y", "image": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    prompt = "{{ q }}{% if image %}{{ image }}{% endif %}"
    assert command(looking, "d.parquet", "--jinja", prompt=prompt) == 0
    assert list(map(seen, looking.prompts())) == [["x", RED], "y"]
    capsys.readouterr()
    main(["show", "run", "x"])
    shown = capsys.readouterr().out
    assert shown.count(f"[image, {len(PNG)} bytes]") == 2 and BASE64[:20] not in shown
    main(["show", "run", "x", "--json"])
    assert json.loads(capsys.readouterr().out)["input"]["image"]["bytes"] == BASE64
