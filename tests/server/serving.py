"""A server on a thread of this process, and ways to call it."""

import contextlib
import http.client
import json
import re
import threading
import time
import warnings

import openai

from specjax.options.serving import ServerOptions
from specjax.server.address import bind, url_of
from specjax.server.server import Server

MODEL = "tiny"


class Client:
    def __init__(self, url, key=None):
        self.url = url
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "any", max_retries=0, http_client=direct
        )

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, with the response unread."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *request, **headers):
        """Returns the status, the body and the headers."""
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            text, is_json = (
                response.read().decode(),
                "json" in response.getheader("content-type", ""),
            )
            return response.status, json.loads(text) if is_json else text, response.headers

    def chat(self, text="a", **fields):
        messages = [{"role": "user", "content": text}]
        return self.openai.chat.completions.create(model=MODEL, **{"messages": messages} | fields)

    def complete(self, prompt="a", **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.openai.completions.create(**{"model": MODEL, "prompt": prompt} | fields)

    def metric(self, name):
        found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        assert found, name
        return sum(map(float, found))

    def wait_for(self, name, value):
        deadline = time.monotonic() + 120
        while self.metric(name) != value:
            assert time.monotonic() < deadline, name
            time.sleep(0.01)


@contextlib.contextmanager
def serving(engine, warm=False, **options):
    small = {"port": 0, "served_model_name": MODEL, "prompt_tokens": 64, "max_new_tokens": 20}
    options = ServerOptions(**small | options)
    server = Server(engine, "the/root", options)
    if warm:
        server.warm_up()
    with bind(options) as bound:
        bound.listen()
        client = Client(url_of(bound), options.api_key)
        (thread := threading.Thread(target=server.run, args=[bound], daemon=True)).start()
        try:
            yield client
        finally:
            client.openai.close()
            server.stop()
            thread.join(60)
            assert not thread.is_alive()
