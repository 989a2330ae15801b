"""The pytest plugin that runs each test with the mark `cuda` on the stand-in device.

The stand-in must be loaded before torch, and the other tests must not see it. So pytest starts a second pytest with
it, the server, when it reaches the first such test. The server imports everything once and never uses the device. It
runs each test in a fork, with the test's own fixtures, and sends the reports back.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from fake_cuda import build

SECONDS = 600  # for one test
_PIPE = "FAKE_CUDA_PIPE"


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs in a process that has the stand-in CUDA device")
    pipe = os.environ.pop(_PIPE, None)
    config.pluginmanager.register(Server(Connection(int(pipe))) if pipe else Client(config))


class Client:
    """The plugin in the pytest that the user started, or in a worker of xdist."""

    def __init__(self, config):
        self.config, self.server, self.obstacle = config, None, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if item.get_closest_marker("cuda") is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # An earlier test of this file may have left fixtures.
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _reports(self, item):
        if self.server is None and self.obstacle is None:
            try:
                self._start({item.path for item in item.session.items if item.get_closest_marker("cuda")})
            except (build.Unavailable, RuntimeError) as error:
                self.obstacle = error
        if isinstance(self.obstacle, build.Unavailable):
            return [_report(item, "skipped", (str(item.path), item.location[1], str(self.obstacle)))]
        if self.obstacle:
            return [_report(item, "failed", str(self.obstacle))]
        try:
            self.pipe.send(item.nodeid)
            answer = self.pipe.recv()
        except (EOFError, OSError):
            answer = f"The stand-in's server has ended:\n{self.output.read_text()[-4000:]}"
            self.pytest_unconfigure()
        if isinstance(answer, str):
            return [_report(item, "failed", answer)]
        return [self.config.hook.pytest_report_from_serializable(config=self.config, data=data) for data in answer]

    def _start(self, files):
        environment = build.environment()
        folder = Path(tempfile.mkdtemp(prefix="cuda", dir=self.config._tmp_path_factory.getbasetemp()))
        self.output = folder / "output"
        self.pipe, theirs = multiprocessing.Pipe()
        options = [f"--basetemp={folder / 'tests'}", f"--tb={self.config.option.tbstyle}", "-p", "no:cacheprovider"]
        with theirs, self.output.open("w") as output:
            self.server = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *sorted(files)],
                cwd=self.config.rootpath,
                env=environment | {_PIPE: str(theirs.fileno()), "PYTEST_ADDOPTS": ""},
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=output,
            )

    def pytest_unconfigure(self):
        if self.server is not None:
            self.pipe.close()
            self.server.send_signal(signal.SIGINT)  # It then ends the test that it may be running.
            self.server.wait()
            self.server = None


def _report(item, outcome, text):
    return pytest.TestReport(item.nodeid, item.location, dict.fromkeys(item.keywords, 1), outcome, text, "call")


class Server:
    """The plugin in the pytest that has the stand-in."""

    def __init__(self, pipe):
        self.pipe, self.collection_errors = pipe, ""

    def pytest_collectreport(self, report):
        self.collection_errors += report.longreprtext

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        missing = f"The stand-in's server did not find this test.\n{self.collection_errors}"
        with suppress(EOFError, KeyboardInterrupt):
            while name := self.pipe.recv():
                self.pipe.send(_run_in_a_fork(items[name]) if name in items else missing)
        os._exit(0)


def _run_in_a_fork(item):
    """Returns the test's reports, or a text that says why there are none."""

    def work():
        os.setsid()
        reports = runtestprotocol(item, log=False)
        theirs.send([item.ihook.pytest_report_to_serializable(config=item.config, report=each) for each in reports])
        os._exit(0)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else f"The test did not end within {SECONDS} s."
    except EOFError:
        process.join()
        return f"The test's process ended with status {process.exitcode}."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
