"""`numvalue serve` in a process of its own on loopback, driven by the real client."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

openai = pytest.importorskip("openai")

from numvalue.shipping import server  # noqa: E402

PLUGIN = """
import numvalue
from numvalue.modeling.parts.encoders import _ENCODERS

numvalue.register_encoder("served")(type("Served", (_ENCODERS["gru"],), {}))
"""


@contextmanager
def serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "numvalue", "serve", *arguments, "--port", str(port)]
    with open("server.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
        try:
            for _ in range(1000):
                assert process.poll() is None, Path("server.log").read_text()
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            yield client
        finally:
            process.send_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_an_adapters_endpoint_answers_as_generate_does_and_outlives_bad_requests(make_adapter):
    Path("plugin.py").write_text(PLUGIN)
    exec(PLUGIN)
    model, tokenizer = make_adapter(encoder="served", max_digits=20)
    prompts, talk = [f"{7**at} + {at}.5 =" for at in range(8)], [{"role": "user", "content": "What is 12 + 7?"}]

    def expected(prompt, **options):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=24, tokenizer=tokenizer, **options)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    def text(ids):
        return tokenizer.decode(ids, skip_special_tokens=True)

    written = list(map(expected, prompts))
    assert any(model.config.num_token_id in ids for ids in written)

    with serving("./adapter", "--plugin", "plugin.py") as client:
        usual = {"model": "./adapter", "temperature": 0, "max_tokens": 24}

        def ask(prompt, stream=False, **options):
            reply = client.completions.create(prompt=prompt, stream=stream, **usual | options)
            return "".join(each.choices[0].text for each in (reply if stream else [reply]))

        def agrees(streamed, ids):  # a stream holds back the bytes of an unfinished character
            return streamed.rstrip("\ufffd") == text(ids).rstrip("\ufffd")

        assert [each.id for each in client.models.list()] == ["./adapter"]
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, prompts)) == list(map(text, written))
            assert all(map(agrees, clients.map(ask, prompts, [True] * 8), written))

        stop = next(letter for letter in text(written[0])[3:] if letter.isascii() and letter.isalnum())
        stopped = expected(prompts[0], stop_strings=[stop])
        assert len(stopped) < len(written[0])
        assert ask(prompts[0], stop=[stop]) == text(stopped) and agrees(ask(prompts[0], True, stop=stop), stopped)

        reply = expected(tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True))
        assert client.chat.completions.create(messages=talk, **usual).choices[0].message.content == text(reply)
        chunks = client.chat.completions.create(messages=talk, stream=True, **usual)
        assert agrees("".join(each.choices[0].delta.content or "" for each in chunks), reply)

        for prompt, options, message in [
            ("9" * 21, {}, "encoder holds 20"),
            ("9" * 21, {"stream": True}, "encoder holds 20"),
            ("", {}, "The prompt is empty"),
            ("7 " * 300, {}, "takes at most 256"),
            ([1, 2], {}, "must be a string"),
            ("1", {"max_tokens": "many"}, "many"),
            ("1", {"model": "other"}, "pinned"),
        ]:
            with pytest.raises(openai.APIError) as refused:
                ask(prompt, **options)
            assert message in str(refused.value.body if "stream" in options else refused.value.response.text)
            assert ask(prompts[1]) == text(written[1])
        usage = client.completions.create(prompt="x" * 250, **usual | {"max_tokens": 999}).usage
        assert (usage.prompt_tokens, usage.total_tokens) == (250, 256)
    assert "Traceback" not in Path("server.log").read_text()


def test_the_parser_of_tool_calls_gets_no_num_either(make_adapter):
    make_adapter()
    tokenizer = server._description.__wrapped__("adapter")[2]

    assert "<num>" in tokenizer.tokenize("it is 12") and tokenizer.decode(tokenizer.encode("it is 12")) == "it is 12"


def test_a_used_port_and_a_missing_model_get_one_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as used:
        port = str(used.getsockname()[1])
        assert "Choose another --host or --port" in cli("serve", "run", "--port", port, status=2).err
    Path("run").mkdir()

    assert "Cannot load a model from run" in cli("serve", "run", "--port", port, status=2).err
