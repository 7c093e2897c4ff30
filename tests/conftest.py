import gc
import os
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

from evalckpt.integrations import openai_batches
from evalckpt.runner.job import desk, retry
from tests.rigs import gsm8k
from tests.rigs.edited import Edited
from tests.rigs.endpoint import Endpoint
from tests.rigs.evals import Eval
from tests.rigs.processes import ON_WINDOWS, Script
from tests.rigs.provider import Provider
from tests.rigs.s3 import Memory, Server

# No client may look for a cloud's metadata service, or for a hub.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_DATASETS_OFFLINE"] = "1"

# What is printed must not depend on the terminal in which the tests were started.
os.environ.update(COLUMNS="80", LINES="24")

# A shell's background job ignores SIGINT, and the tests' child processes would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests of storage, kills and the command. Many others need fork, or programs built for Linux.
FOR_WINDOWS = """
    cli fs/test_buckets.py fs/test_systems.py log store
    edits/test_files.py records/test_values.py runner/test_kills.py runner/test_shards.py
""".split()
# Under Wine these take minutes, and only repeat what others show about the system.
TOO_LONG_FOR_WINDOWS = re.compile(
    r"any_history|any_changed_byte|no_flipped_bit|\[40000|killed_five.*(made up|6b|finetuning)"
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching the imported libraries over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    if ON_WINDOWS and collection_path.name.startswith("test_") and not config.option.file_or_dir:
        name = collection_path.relative_to(config.rootpath / "tests").as_posix()
        return not {name, name.partition("/")[0]}.intersection(FOR_WINDOWS) or None
    return None


def pytest_collection_modifyitems(items):
    if ON_WINDOWS:
        items[:] = [item for item in items if not item.get_closest_marker("posix")]
        items[:] = [item for item in items if not TOO_LONG_FOR_WINDOWS.search(item.name)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def attempt(path):
    return Eval(path)


@pytest.fixture
def edited(path, monkeypatch):
    return Edited(path, monkeypatch)


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    yield script
    script.close()


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    with Endpoint() as endpoint:
        yield endpoint
        endpoint.shutdown()


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    monkeypatch.setattr(desk, "FIRST_POLL_SECONDS", 0.005)
    monkeypatch.setattr(openai_batches, "SETTLING_SECONDS", 0.02)
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture(scope="module")
def chromium():
    """Not for the whole session, since Playwright keeps an event loop running on this thread."""
    from tests.rigs import browser  # Not every environment has Playwright.

    with browser.running():
        yield


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    return gsm8k.made_up(tmp_path_factory.mktemp("made-up"))


@pytest.fixture(params=["published", "made up"])
def recordings(request, made_up):
    return gsm8k.published() if request.param == "published" else made_up


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["memory", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.posix])])
def bucket(request):
    return Memory() if request.param == "memory" else request.getfixturevalue("s3")
