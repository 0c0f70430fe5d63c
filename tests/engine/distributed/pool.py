"""Ranks that stay up between tests, since starting them takes seconds."""

import pickle
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait

import pytest

from tilegrad import distributed as dist
from tilegrad.engine.distributed.pickling import pickled
from tilegrad.engine.distributed.server import in_background

PATIENCE = 90  # a rank on a loaded machine may have many kernels to compile


def _serve(folder):
    with Client(f"{folder}/{dist.get_rank()}") as pipe:
        while job := pipe.recv_bytes():
            try:
                pipe.send_bytes(pickled((pickle.loads(job)(), None)))
            except (Exception, pytest.fail.Exception):
                failure = f"rank {dist.get_rank()}: {traceback.format_exc()}"
                pipe.send_bytes(pickled((None, failure)))
                raise


class Pool:
    """Calling it runs a function on every rank, and lists the results. A failure ends the ranks."""

    def __init__(self, size):
        self.size, self._pipes = size, []

    def _start(self):
        with tempfile.TemporaryDirectory() as folder:
            listeners = [Listener(f"{folder}/{rank}") for rank in range(self.size)]
            launch = dist.launcher(_serve, self.size, device_type="cpu", timeout=PATIENCE)
            self._run = in_background(lambda: launch(folder))
            for listener in listeners:
                with listener:
                    while not wait([listener._listener._socket], 0.1):
                        assert not self._run.done(), self._run.exception()
                    self._pipes.append(listener.accept())

    def __call__(self, function, *args):
        if not self._pipes:
            self._start()
        pipes, self._pipes, results = self._pipes, [], []
        for pipe in pipes:
            pipe.send_bytes(pickled(lambda: function(*args)))
        for pipe in pipes:
            try:
                result, failure = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                failure = str(self._run.exception())
            if failure:
                pytest.fail(failure, pytrace=False)
            results.append(result)
        self._pipes = pipes
        return results

    def close(self):
        for pipe in self._pipes:
            pipe.send_bytes(b"")
        if self._pipes:
            assert self._run.result() == [None] * self.size
