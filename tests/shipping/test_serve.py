"""The endpoint as a whole: each kind of model, a harness, many clients, and the command."""

import gc
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import ByT5Tokenizer

import numvalue
from numvalue.calculator.programs import ARITHMETIC
from numvalue.inference.answers import Answer
from numvalue.inference.rows import Row
from numvalue.inference.scoring import likelihoods

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

PROMPTS = ["12 + 7 =", "it is 3.5 and 400, so ", "no number", "-1,250 * 8 ="]
TALK = [{"role": "user", "content": "What is 12 + 7?"}]
ENDLESS = {"model": "m", "prompt": "Price?", "max_tokens": 70, "logit_bias": {"1": -100}}
PLUGIN = """
import sys, numvalue
from numvalue.modeling.parts.encoders import _ENCODERS

@numvalue.register_encoder("served")
class Served(_ENCODERS["gru"]):
    def __init__(self, config):
        print("An encoder is built.", file=sys.stderr)
        super().__init__(config)
"""


def fond_of_numbers(model, tokenizer):
    """A random model would seldom begin a number."""
    spelled = [tokenizer.decode(token).strip() for token in range(len(tokenizer))]
    bias = torch.tensor([4.0 * (text == "<num>") + 2.0 * (text.isascii() and text.isdigit()) for text in spelled])
    model.get_output_embeddings().register_forward_hook(lambda _, states, logits: logits + bias)
    return model


def echoed(client, prompt):
    reply = client.completions.create(model="m", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    return reply.choices[0].logprobs.token_logprobs


@pytest.fixture
def each_kind(request, make_backbone, base_tokenizer, chat_template):
    if request.param == "adapter":
        model, tokenizer = request.getfixturevalue("make_adapter")()
    elif request.param == "calculator":
        model, tokenizer = numvalue.attach_calculator(make_backbone(), deepcopy(base_tokenizer), width=16)
        torch.nn.init.constant_(model.calculator_head.gate.bias, 5)
        model.calculator_head.operations.bias.data[1 + len(ARITHMETIC)] = 30
    else:
        model, tokenizer = numvalue.attach(make_backbone(), base_tokenizer, encoder_size=16, **request.param)
        if model.config.place_attention:  # at zero, where it starts, every length would be alike
            torch.nn.init.normal_(model.num_projection.top.linear.weight, std=0.3)
    tokenizer.chat_template = chat_template
    return fond_of_numbers(model.eval(), tokenizer), tokenizer


KINDS = [{}, {"place_attention": True}, "adapter", "calculator", {"given_digits": False}, {"num_token": False}]


@pytest.mark.parametrize("each_kind", KINDS, indirect=True, ids=str)
def test_each_kind_of_model_gives_what_complete_and_score_give(each_kind, serve):
    model, tokenizer = each_kind
    *written, reply = numvalue.complete(model, tokenizer, [*PROMPTS, TALK], max_new_tokens=8)
    pairs = [("12 + 7 =", " 19"), ("12 + 7 =", " 20.5."), ("it is 3, and 400 is", " more than -8"), ("1 or 2?", " no")]
    scores = numvalue.score(model, tokenizer, *zip(*pairs, strict=True))
    client, usual = serve(model, tokenizer), {"model": "m", "max_tokens": 8}

    assert [each.text for each in client.completions.create(prompt=PROMPTS, **usual).choices] == written
    assert (
        "".join(each.choices[0].text for each in client.completions.create(prompt=PROMPTS[0], stream=True, **usual))
        == written[0]
    )
    assert client.chat.completions.create(messages=TALK, **usual).choices[0].message.content == reply
    assert any(map(numvalue.find_numbers, written)) and "<num>" not in "".join(written)
    assert client.completions.create(prompt=tokenizer.encode(PROMPTS[0]), **usual).choices[0].text == written[0]
    for (prompt, completion), score in zip(pairs, scores, strict=True):
        assert sum(echoed(client, prompt + completion)[len(tokenizer.encode(prompt)) :]) == pytest.approx(
            score, abs=1e-3
        )
    if isinstance(model, numvalue.CalculatorForCausalLM):  # its head had a say
        assert scores[0] > numvalue.score(model.backbone, tokenizer, ["12 + 7 ="], [" 19"])[0] + 3


def test_a_written_texts_logprobs_are_those_of_score_after_several_numbers_too(make_model, tokenizer, serve):
    model = make_model()
    written = tokenizer.encode(" 19 or 20 or 3")
    steps = iter(written)

    def dictate(_, inputs, output):
        if output.logits.shape[1] == 1:  # generate() asks for no more
            output.logits[0, 0, next(steps)] = 100

    model.register_forward_hook(dictate)
    reply = serve(model, tokenizer).completions.create(
        model="m", prompt="12 + 7 =", logprobs=0, max_tokens=len(written)
    )

    assert reply.choices[0].text == " 19 or 20 or 3"
    assert [sum(reply.choices[0].logprobs.token_logprobs)] == pytest.approx(
        numvalue.score(model, tokenizer, ["12 + 7 ="], [" 19 or 20 or 3"]), abs=1e-3
    )


def test_an_echoed_token_never_sees_its_own_numbers_value_and_sees_the_earlier_ones(make_model, tokenizer, serve):
    model = make_model(place_attention=True)
    client = serve(model, tokenizer)

    for shared, *endings in [
        ("3 + 1", "2 x", "57 x"),
        ("3 + 1.", "5 x", " x"),
        ("3 + 1e-", "5 x", "x"),
        ("3 1", "2", " 2"),
    ]:
        first, second = (echoed(client, shared + ending)[1 : len(tokenizer.encode(shared))] for ending in endings)
        assert first == pytest.approx(second, abs=1e-4)
    for text in ("3 + 1x", "3 + 1.x"):  # with the value, the model would know that no digit comes
        ids = tokenizer.encode(text)
        cuts = len(tokenizer.encode("3 +")), -1
        emitted, given = (likelihoods(model, [Row(ids[:cut], ids[cut:])], 1, given=True)[0] for cut in cuts)
        assert -echoed(client, ids)[-1] == pytest.approx(emitted.losses[-1], abs=1e-4)
        assert emitted.losses[-1] != pytest.approx(given.losses[-1], abs=1e-3)


def test_the_harness_gives_through_the_endpoint_the_scores_of_our_own_integration(taught, client, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    pytest.importorskip("tenacity")
    from lm_eval.tasks import TaskManager

    from numvalue.integrations.lm_eval import NumValueLM

    taught[1].save_pretrained(tmp_path)
    docs = [
        {"question": "Half of 90 is", "choices": [" 45", " 293", " -4.5."], "answer": " 45"},
        {"question": "300 less 7 is ", "choices": ["45", "293", "2.5"], "answer": "293"},
        {"question": "Half of 12 is", "choices": [" 6", " 45", " -1"], "answer": " 6"},
    ]
    (tmp_path / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    files = {"data_files": {"test": str(tmp_path / "docs.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "question"}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "target_delimiter": "",
        },
        "write": {"doc_to_target": "answer", "generation_kwargs": {"until": [";"], "max_gen_toks": 8}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    remote = {"model": "m", "base_url": f"{client.base_url}completions", "tokenizer": str(tmp_path), "max_retries": 1}

    ours, served = (
        lm_eval.simple_evaluate(**model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0)
        for model in ({"model": NumValueLM(*taught)}, {"model": "local-completions", "model_args": remote})
    )

    def answers(found, task):
        return [each for sample in found["samples"][task] for each in sample["filtered_resps"]]

    assert served["results"] == ours["results"] and served["results"]["write"]["exact_match,none"] == 2 / 3
    assert answers(served, "write") == answers(ours, "write")
    (totals, greedy), (our_totals, our_greedy) = (zip(*answers(each, "choose"), strict=True) for each in (served, ours))
    assert totals == pytest.approx(our_totals, abs=1e-3) and greedy == our_greedy and set(greedy) == {True, False}


def test_the_endpoint_and_our_harness_model_warn_of_a_series_that_reads_as_one_number(taught, client, caplog):
    pytest.importorskip("lm_eval")
    from numvalue.integrations.lm_eval import NumValueLM

    harness, text = NumValueLM(*taught), "Mean of [640,128,512]"

    client.completions.create(model="m", prompt=text, max_tokens=1)
    harness.loglikelihood([SimpleNamespace(args=(text, " 4"))])
    harness.loglikelihood_rolling([SimpleNamespace(args=(text,))])
    harness.generate_until([SimpleNamespace(args=(text, {"max_gen_toks": 1}))])

    assert sum("is read as" in message for message in caplog.messages) == 4


def test_answers_that_reach_the_context_together_stay_within_a_table_of_positions(make_backbone, base_tokenizer, serve):
    client = serve(make_backbone("gpt2", max_position_embeddings=12), base_tokenizer)

    reply = client.completions.create(**ENDLESS | {"prompt": ["x", "x" * 5, "x" * 11], "logprobs": 0, "echo": True})

    assert [(len(each.logprobs.tokens), each.finish_reason) for each in reply.choices] == [(12, "length")] * 3


def test_a_tokenizer_that_cannot_tell_its_bytes_is_refused(make_backbone, serve):
    with pytest.raises(numvalue.NumValueError, match="fast tokenizer"):
        serve(make_backbone(), ByT5Tokenizer())


@pytest.fixture
def passes(taught):
    """The batch size of each pass of the model. Each takes `delay` seconds longer."""
    seen = SimpleNamespace(sizes=[], delay=0)

    def note(_, args, inputs):
        seen.sizes.append(len(inputs["input_ids"]))
        time.sleep(seen.delay)

    with taught[0].register_forward_pre_hook(note, with_kwargs=True):
        yield seen


def test_sixteen_clients_share_batches_and_each_gets_its_own_answer_while_others_misbehave(taught, client, passes):
    def asks(at):
        sampled = {"temperature": 1.5, "seed": at} if at % 2 else {}
        return {"model": "m", "prompt": f"Half of {7**at} is" if at % 3 else "Price?", "max_tokens": 3 + at, **sampled}

    def act(at):
        if at >= 14:
            with pytest.raises(openai.BadRequestError):
                client.completions.create(**ENDLESS, temperature=-1)
        elif at >= 10:
            with client.completions.create(**ENDLESS, stream=True) as stream:
                next(stream)
        elif at % 4:
            return client.completions.create(**asks(at)).choices[0].text
        else:
            return "".join(each.choices[0].text for each in client.completions.create(**asks(at), stream=True))

    alone = list(map(act, range(10)))
    passes.sizes, passes.delay = [], 0.005
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(act, range(16)))[:10] == alone

    assert max(passes.sizes) > 2 and len(set(alone)) > 5
    assert alone[2] == numvalue.complete(*taught, [asks(2)["prompt"]], max_new_tokens=5)[0]
    act(1)
    gc.collect()
    assert sum(type(each) is Answer for each in gc.get_objects()) <= 1  # the last may still be on its way out


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_its_client_hangs_up(client, passes, stream):
    passes.delay = 0.02
    if stream:
        with client.completions.create(**ENDLESS, n=100, stream=True) as chunks:  # two batches
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**ENDLESS, n=100, timeout=0.3)

    client.completions.create(**ENDLESS | {"max_tokens": 1})

    assert passes.sizes[-1] == 1 and set(passes.sizes[:-1]) <= {64} and len(passes.sizes) < 60


def test_a_prompt_on_which_the_model_fails_costs_only_its_own_request(make_model, tokenizer, serve):
    model, (x,), (y,) = make_model(), tokenizer.encode("x"), tokenizer.encode("y")
    model.get_input_embeddings().weight.data[y] = torch.nan
    expected = numvalue.complete(model, tokenizer, ["1 +"], max_new_tokens=2)
    client, sizes = serve(model, tokenizer), []

    def fail(_, args, inputs):
        sizes.append(len(inputs["input_ids"]))
        time.sleep(0.5 * (len(sizes) == 1))  # so that the others wait together
        if inputs["input_ids"].shape[1] > 1 and x in inputs["input_ids"]:
            raise RuntimeError("out of memory")

    def ask(prompt, stream=False):
        try:
            reply = client.completions.create(model="m", prompt=prompt, max_tokens=2, stream=stream)
            return "".join(each.choices[0].text for each in (reply if stream else [reply]))
        except openai.APIError as error:
            return error.body["message"]

    model.register_forward_pre_hook(fail, with_kwargs=True)
    with ThreadPoolExecutor(6) as clients:
        found = list(clients.map(ask, ["1 +", "1 +", "x x", "x x", "y", "1 +"], [False, True] * 3))

    assert found[:2] + found[5:] == expected * 3 and max(sizes) > 1
    assert found[2:4] == ["RuntimeError: out of memory"] * 2 and "not finite" in found[4]


def test_the_command_loads_once_and_says_that_it_runs_only_when_it_does(make_model, tokenizer, tmp_path):
    """In a new interpreter, since only there the package starts as the command, without its models."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    exec(PLUGIN, {})
    (model := make_model(encoder="served")).save_pretrained(tmp_path / "run")
    tokenizer.save_pretrained(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "numvalue", "serve", "./run", "--plugin", "plugin.py", "--port", str(port)]

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "Uvicorn running" not in log and (line := process.stderr.readline()):
                log += line
            assert f"Uvicorn running on http://127.0.0.1:{port}" in log
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            reply = client.completions.create(model="./run", prompt="12 + 7 =", max_tokens=4)
        finally:
            process.send_signal(signal.SIGINT)
        printed, rest = process.communicate()

    assert [reply.choices[0].text] == numvalue.complete(model, tokenizer, ["12 + 7 ="], max_new_tokens=4)
    assert log.count("An encoder is built.") == 1
    assert (process.returncode, printed) == (0, "") and "Traceback" not in log + rest


def test_a_used_port_and_a_missing_model_get_one_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as used:
        port = str(used.getsockname()[1])
        assert "Choose another --host or --port" in cli("serve", "run", "--port", port, status=2).err
    Path("run").mkdir()

    assert "Cannot load a model from run" in cli("serve", "run", "--port", port, status=2).err
