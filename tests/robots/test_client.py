"""The robot's client, against a server whose actions are the numbers of their steps."""

import contextlib
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from robots import UserError, wire
from robots.client import Client, shrink
from robots.transforms.images import resize_with_pad
from tests.helpers import wait_until


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Counting:
    """Answers after the robot has ticked a drawn number of times, or as `trouble` says for that request."""

    def __init__(self, delays, trouble=()):
        self.delays, self.trouble, self.requests, self.ticks = delays, dict(trouble), [], 0
        self.metadata = {"real_time": True, "cameras": {"images/top": [6, 6]}, "step": 5}
        self.is_over, self.rng = False, np.random.default_rng(0)

    def __call__(self, socket):
        socket.send(wire.pack(self.metadata))
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                self.requests.append(request := wire.unpack(message))
                if (trouble := self.trouble.get(len(self.requests))) == "vanish":
                    return
                due = request["tick"] + self.rng.choice(self.delays) * (request["state"] % 1000 > 0)
                wait_until(lambda due=due: self.is_over or self.ticks >= due)
                socket.send(trouble or wire.pack({"actions": request["state"] + np.arange(12.0)[:, None]}))

    @contextlib.contextmanager
    def client(self, **options):
        with serve(self, "127.0.0.1", 0) as server:
            threading.Thread(target=server.serve_forever).start()
            with Client(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", **options) as client:
                try:
                    yield client
                finally:
                    self.is_over = True

    def drive(self, client, count, start=0):
        done, picture = [], np.zeros((3, 20, 30), np.uint8)
        while len(done) < count:
            action = client.act({"state": start + len(done), "tick": self.ticks, "images": {"top": picture}})
            done += [] if action is None else [action[0]]
            self.ticks += 1
            time.sleep(0.001)
        return done


@pytest.mark.parametrize("options", [{}, {"ask_after": 1}, {"ensemble": 0.01}])
def test_no_step_is_skipped_or_repeated_under_random_delays_and_faults(options, caplog):
    server = Counting(delays=range(16), trouble={4: "vanish", 7: wire.BUSY})
    with server.client(**options) as client:
        np.testing.assert_allclose(server.drive(client, 150), np.arange(150), atol=1e-9)
    assert client.dry_ticks > 0
    assert "have run out" in caplog.text
    guided = [request for request in server.requests if wire.REMAINING in request]
    assert bool(guided) == ("ensemble" not in options)
    for request in guided:
        left = request[wire.REMAINING][:, 0]
        assert left.tolist() == list(range(request["state"], request["state"] + len(left)))
        assert request[wire.DELAY] <= len(left)
    assert server.requests[0]["images"]["top"].shape == (6, 6, 3)


def test_it_measures_its_delay_and_a_reset_drops_the_answer_under_way():
    server = Counting(delays=[3])
    with server.client() as client:
        server.drive(client, 40)
        assert min(client.delays) >= 3
        assert server.requests[-1][wire.DELAY] >= min(3, len(server.requests[-1][wire.REMAINING]))
        server.is_over = True
        client.reset()
        assert server.drive(client, 20, start=1000) == list(range(1000, 1020))


def test_a_refusal_and_another_policy_are_errors():
    server = Counting(delays=[0], trouble={2: "The state is wrong.", 3: "vanish"})
    with server.client() as client:
        with pytest.raises(UserError, match="refused the request: The state is wrong"):
            server.drive(client, 50)
        server.metadata["step"] = 6
        with pytest.raises(UserError, match="now serves another policy"):
            server.drive(client, 50)


@pytest.mark.parametrize("shape", [(480, 640), (640, 480), (224, 224), (1080, 1920), (900, 300)])
def test_it_shrinks_pictures_as_training_does(shape):
    picture = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    np.testing.assert_array_equal(shrink(picture, 224, 224), resize_with_pad(picture, 224, 224))


def test_it_needs_only_three_packages():
    program = "import sys, robots.client; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded, bare = (
        set(subprocess.check_output([sys.executable, "-c", own], text=True).split())
        for own in (program, program.replace("robots.client", "numpy, msgpack, websockets.sync.client"))
    )
    assert loaded - bare - sys.stdlib_module_names == {"robots"}
