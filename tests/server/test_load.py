import concurrent.futures
import json
import logging
import signal
import subprocess
import sys
import threading

import numpy as np
import openai
import pytest

import specjax
from specjax import Engine, InputError, Request, Settings
from specjax.checkpoints import ByteTokenizer
from specjax.drafters import AutoDrafter
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import Shape
from specjax.options.serving import ServerOptions
from specjax.server.address import bind
from specjax.server.choices import Choice
from tests import toys
from tests.server.serving import Client, serving

RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
ENDLESS = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "temperature": 0}
GREEDY = {"temperature": 0}


@pytest.fixture
def rounds(monkeypatch):
    """Each round waits until this semaphore lets it."""
    allowed, fetch = threading.Semaphore(0), ModelRunner.fetch
    monkeypatch.setattr(
        ModelRunner, "fetch", lambda *given: allowed.acquire(timeout=60) and fetch(*given)
    )
    return allowed


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_row(rounds, stream):
    with serving(toys.reciting("Hello", batch_size=1), max_queue=0) as client:
        first = client.send("/v1/completions", ENDLESS | {"stream": stream})
        rounds.release()
        client.wait_for(RUNNING, 1)
        status, _, headers = client.call("/v1/completions", ENDLESS)
        assert (status, headers["retry-after"]) == (429, "1")
        first.close()
        while client.call("/v1/completions", {"prompt": ""})[0] == 429:
            pass
        rounds.release()
        client.wait_for(RUNNING, 0)
        assert client.metric("vllm:generation_tokens_total") == 4
        rounds.release(100)
        assert client.complete(**GREEDY).choices[0].text == "Hello"


def test_a_request_that_fails_harms_no_other_and_no_prompt_is_logged(monkeypatch, caplog):
    take = Choice.take

    def failing(choice, output):
        if len(choice.row.prompt) > 1:
            raise ValueError(ByteTokenizer().decode(choice.row.prompt))
        return take(choice, output)

    monkeypatch.setattr(Choice, "take", failing)
    with serving(toys.reciting("Hello")) as client, caplog.at_level(logging.INFO, "specjax"):
        good = client.complete(stream=True, **GREEDY)
        with pytest.raises(openai.InternalServerError):
            client.complete("secret")
        with pytest.raises(openai.APIError, match="failed with ValueError"):
            list(client.complete("secret", stream=True))
        assert "".join(chunk.choices[0].text for chunk in good) == "Hello"
    assert "ValueError" in caplog.text
    assert "secret" not in caplog.text


def test_logits_that_are_not_finite_give_an_error():
    broken = toys.constant([float("nan")] * 259)
    with serving(Engine(broken, None, ByteTokenizer())) as client:
        status, body, headers = client.call("/v1/completions", {"prompt": "a"})
    assert (status, headers["x-should-retry"]) == (500, "false")
    assert "not finite" in body["error"]["message"]


def test_a_key_is_needed_for_all_but_health():
    with serving(toys.reciting("Hello"), api_key="k1") as client:
        for path in ("/v1/models", "/metrics", "/tokenizer_info"):
            keys = ({}, {"Authorization": "Bearer k"}, {"Authorization": "Bearer k1", "Host": "lb"})
            assert [client.call(path, **key)[0] for key in keys] == [401, 401, 200]
        assert client.call("/health")[0] == 200


def test_a_web_page_is_refused_unless_its_origin_is_allowed():
    origin, asks = "http://localhost:3000", {"Access-Control-Request-Method": "POST"}
    with serving(toys.reciting("Hello")) as client:
        status, _, headers = client.call("/v1/completions", ENDLESS, Origin=origin)
        assert (status, headers["access-control-allow-origin"]) == (403, None)
        hosts = ("pages.example", "127.0.0.1.example", "[", "localhost:1", "[::1]:1")
        assert [client.call("/v1/models", Host=host)[0] for host in hosts] == [403] * 3 + [200] * 2
    with serving(toys.reciting("Hello"), allow_origin=[origin], api_key="k") as client:
        status, _, headers = client.call("/v1/completions", None, "OPTIONS", Origin=origin, **asks)
        assert (status, headers["access-control-allow-origin"]) == (200, origin)
        key = {"Authorization": "Bearer k"}
        assert [client.call("/v1/models", Origin=one, **key)[0] for one in (origin, "null")] == [
            200,
            403,
        ]


def test_only_the_loopback_address_goes_without_a_key(run):
    assert ServerOptions().host == "127.0.0.1"
    status, _, notes = run("serve", "--target", "absent", "--host", "0.0.0.0")
    assert (status, "--api-key" in notes) == (2, True)
    for waiver in ({"api_key": "k"}, {"allow_unauthenticated": True}):
        bind(ServerOptions(host="0.0.0.0", port=0, **waiver)).close()  # It never listens.
    with pytest.raises(InputError, match="visible"):
        bind(ServerOptions(api_key="", port=0))
    with bind(ServerOptions(port=0)) as taken, pytest.raises(InputError, match="cannot listen"):
        bind(ServerOptions(port=taken.listen() or taken.getsockname()[1]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("t5", {"draft": "suffix"}), ("gpt2", {"mesh": "data=2,model=2", "k": 2})],
    ids=["llama", "t5", "mesh"],
)
def test_a_warm_server_gives_generates_text_under_load(family, options):
    name = f"random:{family}-tiny"
    engine = specjax.load(name, **{"draft": f"{name}:1"} | options, dtype="float32", batch_size=4)
    prompts = [f"A shared start, long enough to be kept. {index}" for index in range(12)]
    limits = [4, 60, 9, 5] * 3
    expected = [
        engine.generate(prompt, max_new_tokens=limit, temperature=1.0, seed=1).text
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    with serving(engine.replace(), warm=True) as client:
        compiled = client.metric("specjax:compiled_programs_total")
        assert client.complete("a", temperature=0).usage.completion_tokens > 0
        assert (
            client.metric("specjax:compiled_programs_total") <= compiled + 2
        )  # The prefix cache's.
        with concurrent.futures.ThreadPoolExecutor(6) as threads:
            answers = list(
                threads.map(lambda p, n: client.complete(p, max_tokens=n, seed=1), prompts, limits)
            )
        assert [one.choices[0].text for one in answers] == expected
        usage = client.complete(prompts[0], max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens
        assert (
            client.chat(extra_body={"structured_outputs": {"choice": ["yes"]}})
            .choices[0]
            .message.content
            == "yes"
        )


@pytest.mark.thorough
def test_sigterm_lets_running_requests_finish():
    command = "serve --target random:llama-tiny --port 0 --batch-size 1 --prompt-tokens 64"
    with subprocess.Popen(
        [sys.executable, "-m", "specjax", *command.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            client = Client(url.removesuffix("/v1"))
            # The logprobs need a program that is not compiled yet, so the request takes seconds.
            body = ENDLESS | {"logprobs": 2, "n": 3}
            running = client.send("/v1/completions", body | {"stream": True}).getresponse()
            process.send_signal(signal.SIGTERM)
            events = running.read().decode().split("\n\n")
            ends = [json.loads(one[6:])["choices"][0]["finish_reason"] for one in events[:-2]]
            assert (ends.count("length"), events[-2]) == (3, "data: [DONE]")
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_batch_shrinks_with_the_load_and_each_row_keeps_its_tokens(family):
    target = toys.tiny(family)
    engine = Engine(target, toys.drafting(toys.perturbed(target), 2), batch_size=8)
    requests = [
        Request([5 + at] * (3 + at), Settings(max_new_tokens=limit, temperature=1.0, seed=at))
        for at, limit in enumerate([20, 20, 20, 70, 20, 128])
    ]
    scheduler, tokens, sizes = engine.new_scheduler(Shape(1, 64, 128)), [[] for _ in requests], []
    for request in requests:
        scheduler.add(request)
    while scheduler.has_requests:
        for output in scheduler.step():
            tokens[output.id] += output.tokens
        sizes.append(scheduler._batch and scheduler._batch.shape.batch)
    assert tokens == [one.tokens for one in engine.replace(batch_size=1).generate(requests)]
    assert list(dict.fromkeys(sizes)) == [8, 4, 1, None]


@pytest.mark.thorough
def test_the_draft_reads_no_prompt_under_a_load_at_which_it_cannot_pay():
    target, costs = toys.tiny("llama"), np.float32([[1, 1.1, 1.2], [1, 2, 3]])
    engine = Engine(target, AutoDrafter.of(toys.drafting(target, 2), costs), batch_size=4)

    def drafted(count):
        scheduler, total = engine.new_scheduler(Shape(1, 64, 128)), 0
        for at in range(count):
            scheduler.add(Request([5 + at, 6], Settings(max_new_tokens=8 + 20 * (at == 0))))
        while scheduler.has_requests:
            total += sum(one.completion.drafted for one in scheduler.step() if one.finished)
        return total

    assert drafted(4) == 0 < drafted(2)
