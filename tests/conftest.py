import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from evalckpt.fs import disk
from evalckpt.models import openai_batches
from evalckpt.runner.job import batch_queue, retry
from tests.rigs import gsm8k, selection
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


def pytest_addoption(parser):
    parser.addoption(
        "--what-can-differ",
        action="store_true",
        default=ON_WINDOWS,
        help="run only the tests that can come out differently on this Python or system",
    )


def pytest_xdist_auto_num_workers():
    """One worker more than there are cores, since many tests wait for a process or a server."""
    # Under Wine, its server takes up any time that the workers leave.
    if ON_WINDOWS or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return cores + 1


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
    is_selecting = config.option.what_can_differ and collection_path.match("test_*.py")
    if is_selecting and not selection.file_can_differ(collection_path.name, ON_WINDOWS):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.option.what_can_differ:
        items[:] = [item for item in items if selection.item_can_differ(item, ON_WINDOWS)]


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
    monkeypatch.setattr(batch_queue, "FIRST_POLL_SECONDS", 0.005)
    monkeypatch.setattr(openai_batches, "SETTLING_SECONDS", 0.02)
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def empty_project(tmp_path_factory, monkeypatch):
    """For a test that makes hundreds of starts, each of which would list the whole checkout."""
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))


@pytest.fixture
def no_syncs(monkeypatch):
    """For a test that makes thousands of runs, and cuts no power."""
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    monkeypatch.setattr(disk, "sync_path", lambda path: None)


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
