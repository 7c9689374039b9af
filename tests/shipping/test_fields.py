"""Each field of a request, sent by the real client to a model that answers `Half of 90 is` with ` 45; done`."""

import json
import logging
import time
import urllib.error
import urllib.request
from functools import partial

import pytest

import numvalue

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

from openai.types import Completion, completion_create_params  # noqa: E402
from openai.types.chat import ChatCompletion, ChatCompletionChunk  # noqa: E402
from openai.types.chat import completion_create_params as chat_create_params  # noqa: E402

from numvalue.shipping import fields, server  # noqa: E402

PROMPT, TALK, ANSWER = "Half of 90 is", [{"role": "user", "content": "Half of 90?"}], " 45; done"


def request(client, chat, **body):
    if chat:
        return client.chat.completions.create(model="m", messages=TALK, stream="stream" in body, extra_body=body)
    return client.completions.create(model="m", prompt=PROMPT, stream="stream" in body, extra_body=body)


def text_of(choice):
    return choice.text if hasattr(choice, "text") else (getattr(choice, "delta", None) or choice.message).content


def texts(client, chat, **body):
    reply, found = request(client, chat, **body), {}
    for choice in (choice for part in (reply if "stream" in body else [reply]) for choice in part.choices):
        found[choice.index] = found.get(choice.index, "") + text_of(choice)
    return [found[index] for index in range(len(found))]


@pytest.fixture(params=[False, True], ids=["completions", "chat"])
def chat(request):
    return request.param


@pytest.fixture
def ask(client, chat):
    return partial(texts, client, chat)


def post(client, path, body, kind="application/json"):
    try:
        with urllib.request.urlopen(
            urllib.request.Request(f"{client.base_url}{path}", body, {"Content-Type": kind})
        ) as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


@pytest.mark.parametrize(
    ("declared", "ours"),
    [(completion_create_params, fields.CompletionRequest), (chat_create_params, fields.ChatRequest)],
)
def test_each_field_that_openai_declares_is_read_or_has_its_reason_to_be_refused(declared, ours):
    assert set(declared.CompletionCreateParamsStreaming.__annotations__) <= {*ours.model_fields, *ours.unsupported}


def test_neutral_values_and_nulls_change_nothing(ask, chat):
    neutral = {"n": 1, "logit_bias": {}, "top_p": 1, "stop": [], "frequency_penalty": 0, "seed": None, "user": ""}
    if chat:
        neutral |= {"tools": [], "tool_choice": "none", "store": False, "response_format": {"type": "text"}}
        neutral |= {"logprobs": False, "modalities": ["text"], "service_tier": "auto", "audio": None}
    else:
        neutral |= {"suffix": "", "best_of": 1, "echo": False}

    assert ask() == ask(**neutral) == ask(temperature=0, seed=3) == [ANSWER]


def test_a_temperature_samples_and_a_seed_repeats_it(ask):
    hot = partial(ask, temperature=1.9, max_tokens=6)
    drawn = [hot(seed=seed)[0] for seed in range(8)]
    several = hot(seed=5, n=8)

    assert len(set(drawn)) > 4 and len(set(several)) > 4
    assert several[0] == drawn[5] and several == hot(seed=5, n=8, stream=True) != hot(seed=-5, n=8)
    assert hot(n=8) != hot(n=8)
    assert ask(temperature=1.9, top_p=0, n=3) == ask(temperature=1e-300, n=3) == [ANSWER] * 3
    assert ask(n=8, seed=1, max_tokens=6) == ask(n=8, seed=1, max_tokens=6, temperature=1)


def test_samples_follow_the_models_probabilities(client, taught):
    first = request(client, False, max_tokens=1, logprobs=20).choices[0].logprobs.top_logprobs[0]
    (letter,) = taught[1].encode("e")
    gap = first[""] - numvalue.score(*taught, [PROMPT], ["e"])[0]

    drawn = texts(client, False, max_tokens=1, n=128, seed=0, temperature=0.5, logit_bias={letter: gap - 0.55})

    assert 20 < drawn.count("e") < 44 and drawn.count("") + drawn.count("e") > 124  # e^-1.1 is odds of 1 to 3


@pytest.mark.parametrize("stream", [{}, {"stream": True}], ids=str)
def test_a_stop_string_ends_the_text_and_is_no_part_of_it(ask, stream):
    for stop, left in [(";", " 45"), (["one", "5; d"], " 4"), (" 4", ""), (["5;x", "ne!", "<num>"], ANSWER)]:
        assert ask(stop=stop, **stream) == [left]


def test_logit_bias_and_penalties_move_the_choice(ask, taught):
    (x,) = taught[1].encode("x")
    forced = partial(ask, max_tokens=6)

    assert forced(logit_bias={x: 80}) == forced(logit_bias={x: 80.5}) == ["x" * 6]
    assert forced(logit_bias={taught[0].config.num_token_id: 100}) == [""]
    assert forced(logit_bias={0: 100}, stop="<pad>", stream=True) == [""]
    pair = {"logit_bias": {x: 90, taught[1].encode("y")[0]: 90}}
    assert set(forced(**pair, frequency_penalty=2)[0]) == set(forced(**pair, presence_penalty=2)[0]) == {"x", "y"}
    assert len(set(forced(**pair, presence_penalty=-2)[0])) == 1


def test_usage_and_finish_reason_are_true(client, chat, taught):
    tokenizer = taught[1]
    read = len(tokenizer.encode("user: Half of 90?<eos>assistant:" if chat else PROMPT))
    whole, endless = len(tokenizer.encode(f"{ANSWER}<eos>")), {"logit_bias": {"1": -100}}

    for body, reason, written in [
        ({}, "stop", whole),
        ({"max_tokens": whole}, "stop", whole),
        ({"n": 2, "temperature": 0}, "stop", 2 * whole),
        ({"stop": "5"}, "stop", 3),
        ({"max_completion_tokens" if chat else "max_tokens": 2}, "length", 2),
        ({"max_tokens": 999, **endless}, "length", 80 - read),
    ]:
        reply = request(client, chat, **body)
        (ChatCompletion if chat else Completion).model_validate(reply.to_dict())
        assert reply.choices[0].finish_reason == reason
        usage = reply.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (read, written, read + written)


def test_a_stream_comes_in_pieces_and_ends_with_a_reason_the_usage_and_done(client, chat):
    body = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
    body |= {"messages": TALK} if chat else {"prompt": PROMPT}

    status, sent = post(client, "chat/" * chat + "completions", json.dumps(body).encode())

    *events, done, rest = sent.split("\n\n")
    *chunks, counts = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (status, done, rest) == (200, "data: [DONE]", "") and len(chunks) > 2
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (counts["choices"], counts["usage"]) == ([], request(client, chat).usage.to_dict())
    if chat:
        assert [ChatCompletionChunk.model_validate(each).choices[0].delta.role for each in chunks[:2]] == [
            "assistant",
            None,
        ]


def test_prompts_come_as_texts_or_ids_alone_or_in_lists(client, taught):
    ask, encode = partial(texts, client, False), taught[1].encode

    assert ask(prompt=[PROMPT]) == ask(prompt=encode(PROMPT)) == ask(prompt=[encode(PROMPT)]) == [ANSWER]
    assert ask(prompt="300 less 7 is ") == numvalue.complete(*taught, ["300 less 7 is "]) == [" 293; done"]
    assert ask(prompt=encode("300 less 7 is ")) == ["293; done"]
    assert ask(prompt=["Price?", PROMPT], n=2, temperature=0, stream=True) == [" 5 € or 6 €"] * 2 + [ANSWER] * 2
    assert ask(echo=True) == ask(echo=True, stream=True) == ask(echo=True, prompt=encode(PROMPT)) == [PROMPT + ANSWER]
    assert ask(echo=True, prompt="a<eos>b 1 ", max_tokens=0) == ["a<eos>b 1 "]


def test_a_message_may_have_parts_and_a_reply_can_be_sent_back(client, taught):
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Half of", " 90?")]}]
    reply = request(client, True, messages=parts).choices[0].message
    longer = [*TALK, reply.model_dump(), *TALK]

    assert reply.content == ANSWER
    assert texts(client, True, messages=longer, max_tokens=5) == numvalue.complete(*taught, [longer], max_new_tokens=5)


def test_logprobs_spell_the_text_and_add_up_to_its_score(client, taught):
    for prompt, body, text in [("Price?", {}, " 5 € or 6 €"), (PROMPT, {"stop": "; done"}, " 45")]:
        (choice,) = request(client, False, prompt=prompt, logprobs=2, **body).choices
        found = choice.logprobs
        assert choice.text == "".join(found.tokens) == text and "<num>" not in choice.to_json()
        assert all(text.startswith(token, at) for token, at in zip(found.tokens, found.text_offset, strict=True))
        assert [sum(found.token_logprobs)] == pytest.approx(numvalue.score(*taught, [prompt], [text]), abs=1e-4)
        assert [(len(top), max(top.values())) for top in found.top_logprobs] == [(2, x) for x in found.token_logprobs]

    for stream in ({}, {"stream": True}):
        reply = request(client, True, logprobs=True, top_logprobs=3, **stream)
        content = (next(reply) if stream else reply).choices[0].logprobs.content
        assert b"".join(bytes(each.bytes) for each in content).decode() == ANSWER
        assert [sum(each.logprob for each in content)] == pytest.approx(
            numvalue.score(*taught, [TALK], [ANSWER.lstrip()]), abs=1e-4
        )
        assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in content)


def test_an_echo_with_one_new_token_has_one_entry_more_even_if_that_ends_the_text(client, taught):
    for text in (PROMPT + ANSWER, PROMPT):  # then come the end, and <num>
        ids = taught[1].encode(text)
        (choice,) = request(client, False, prompt=ids, echo=True, logprobs=0, max_tokens=1).choices
        found = choice.logprobs
        assert choice.text == "".join(found.tokens) == text and len(found.tokens) == len(ids) + 1
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None


def test_who_asks_is_logged_and_metadata_comes_back(client, caplog):
    with caplog.at_level(logging.INFO, "numvalue"):
        reply = request(client, True, user="ann", safety_identifier="a1", metadata={"run": "7"})

    assert f"{reply.id} is for 'ann' and 'a1'" in caplog.text and reply.to_dict()["metadata"] == {"run": "7"}


REFUSED = [
    ({"temperature": -1}, "greater than or equal to 0"),
    ({"temperature": 2.5}, "less than or equal to 2"),
    ({"top_p": 1.5}, "less than or equal to 1"),
    ({"max_tokens": "many"}, "valid integer"),
    ({"n": 0}, "greater than or equal to 1"),
    ({"stop": [""]}, "at least 1 character"),
    ({"logit_bias": {"99999": 1}}, "no token id"),
    ({"logit_bias": {"7": 101}}, "less than or equal to 100"),
    ({"stream_options": {"include_usage": True}}, "for a stream"),
    ({"stream_options": {"include_obfuscation": True}, "stream": True}, "include_obfuscation"),
    ({"model": "other"}, "Ask for 'm'"),
    ({"temprature": 1}, "Did you mean 'temperature'?"),
]
REFUSED_IN_COMPLETIONS = [
    ({"suffix": " END"}, "fills no gaps"),
    ({"best_of": 3}, "n choices"),
    ({"logprobs": True}, "valid integer"),
    ({"prompt": None}, "required"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": [1.5]}, "a list of token ids"),
    ({"prompt": [5, -1]}, "-1 is no token id"),
    ({"prompt": ["1", "9" * 33], "stream": True}, "prompt[1]"),
    ({"prompt": "x" * 80}, "context holds 80"),
    ({"prompt": [5] * 81, "max_tokens": 0}, "context holds 80"),
    ({"prompt": ["1"] * 9, "n": 128}, "limit is 1024"),
]
REFUSED_IN_CHAT = [
    ({"messages": TALK * 2}, "Roles must alternate"),
    ({"messages": []}, "at least 1"),
    ({"messages": [*TALK, {"role": "assistant", "content": "4"}]}, "assistant's own"),
    ({"messages": [{**TALK[0], "name": "ann"}]}, "at 0.name"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "differs"),
    ({"response_format": {"type": "json_object"}}, "format"),
    *(({name: "asked"}, "Leave it out") for name in fields.ChatRequest.unsupported),
]


def test_a_refusal_is_a_400_that_names_the_field_and_the_reason(ask, chat):
    for body, reason in REFUSED + (REFUSED_IN_CHAT if chat else REFUSED_IN_COMPLETIONS):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(**body)
        name, message = next(iter(body)), refused.value.body["message"]
        assert refused.value.param == name and message.startswith(f"{name}: ") and reason in message
    assert ask() == [ANSWER]


def test_ids_are_checked_as_a_text_is(client, taught):
    ids, num = taught[1].encode("it is 12 or " + "9" * 33), taught[0].config.num_token_id

    for prompt, reason in [(ids, "encoder holds 32"), ([each for each in ids[:-30] if each != num], "no values")]:
        with pytest.raises(openai.BadRequestError, match=reason):
            request(client, False, prompt=prompt)
    assert request(client, False, prompt=ids[-5:], max_tokens=1).usage.prompt_tokens == 5  # cut within a number


def test_a_prompt_of_a_megabyte_is_refused_without_being_tokenized_whole(ask, chat):
    text, start = "1 + 2 and so " * 100_000, time.process_time()

    with pytest.raises(openai.BadRequestError, match="context holds 80"):
        ask(**{"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text})

    assert time.process_time() - start < 0.5


def test_what_is_no_request_gets_its_reason_too(client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    for path, body, kind, status, reason in [
        ("completions", b"{", "application/json", 400, "Invalid JSON"),
        ("completions", b"[]", "application/json", 400, "JSON object"),
        ("completions", rb'{"prompt": "\ud83d"}', "application/json", 400, "Invalid JSON"),
        ("completions", b'{"prompt": "1", "temperature": NaN}', "application/json", 400, "temperature"),
        ("completions", b'{"prompt": "1"}', "text/plain", 415, "application/json"),
        ("completions", b" " * (server.MOST_BYTES + 1), "application/json", 413, "4 MiB"),
        ("responses", b"{}", "application/json", 404, "/v1/chat/completions"),
    ]:
        found = post(client, path, body, kind)
        assert found[0] == status and reason in found[1]
