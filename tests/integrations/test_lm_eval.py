import json
from types import SimpleNamespace

import pytest
import torch

import numvalue
from numvalue import NumValueError

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from numvalue.integrations.lm_eval import NumValueLM  # noqa: E402

DOCS = [
    {"question": "12 + 7 =", "choices": ["19", "20.5"], "text": "it is 12345 and 3.25, so -98765 and 4 " * 9},
    {"question": "it is 3 and 400, so", "choices": ["403", "it"], "text": "12 + 7 = 19"},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["@@"], "max_gen_toks": 6}},
}


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_the_real_harness_agrees_with_our_own_functions(make_model, tokenizer, tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "docs.jsonl").write_text("\n".join(map(json.dumps, DOCS)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "docs.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "{{choices[0]}}",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    samples = lm_eval.simple_evaluate(
        model="numvalue",
        model_args=f"pretrained={tmp_path / 'model'}",
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        batch_size=3,
        bootstrap_iters=0,
    )["samples"]

    for doc, chosen, rolled, written in zip(DOCS, *(samples[name] for name in TASKS), strict=True):
        scores = numvalue.score(model, tokenizer, [doc["question"]] * 2, [f" {each}" for each in doc["choices"]])
        assert [each[0] for each in chosen["filtered_resps"]] == pytest.approx(scores, abs=1e-4)
        whole = numvalue.perplexity(model, tokenizer, doc["text"], overlap=1)
        assert rolled["filtered_resps"] == pytest.approx([whole["log_likelihood"]], rel=1e-5)
        assert written["filtered_resps"] == numvalue.complete(model, tokenizer, [doc["question"]], max_new_tokens=6)


def test_a_plain_model_scores_as_under_the_stock_class_and_ours_does_not(
    make_backbone, make_model, base_tokenizer, tokenizer
):
    asked = requests(("12 + 7 =", " 19"), ("", "it is 3"), ("it is 3 and ", "4"))

    def both(*pair):
        return [[total for total, _ in kind(pair[0], tokenizer=pair[1]).loglikelihood(asked)] for kind in kinds]

    kinds = (NumValueLM, lambda model, tokenizer: HFLM(model, backend="causal", tokenizer=tokenizer))
    ours, stock = both(make_backbone(), base_tokenizer)
    assert ours == pytest.approx(stock, abs=1e-4)
    ours, stock = both(make_model(), tokenizer)
    assert ours[0] != pytest.approx(stock[0], abs=1e-2)  # the stock class gives no number its value


def test_a_number_that_the_context_only_begins_is_not_given(make_model, tokenizer):
    model = make_model()
    ids = torch.tensor([tokenizer.encode("it is 1234")])
    following = model(ids).logits[0, -3:-1].log_softmax(1)

    ((total, greedy),) = NumValueLM(model, tokenizer).loglikelihood(requests(("it is 12", "34")))

    assert total == pytest.approx(following[[0, 1], ids[0, -2:]].sum().item(), abs=1e-4)
    assert not greedy


def test_a_sign_at_the_contexts_end_is_not_scored_again(make_model, tokenizer):
    context, continuation = NumValueLM(make_model(), tokenizer)._encode_pair("it is -", "5")

    assert tokenizer.decode(context + continuation, skip_special_tokens=True) == "it is -5"


def test_a_long_context_loses_whole_numbers_and_says_so(make_model, tokenizer, caplog):
    model, kept = make_model(), " + 7 ="
    room = len(tokenizer.encode(kept + " 19")) + 3
    harness = NumValueLM(model, tokenizer, max_length=room)

    ((total, _),) = harness.loglikelihood(requests((f"123456{kept}", " 19")))
    ids, _ = harness.tok_batch_encode([f"123456{kept} 19 "], left_truncate_len=room)

    assert [total] == pytest.approx(numvalue.score(model, tokenizer, [kept], [" 19"]))
    assert ids.tolist() == [tokenizer.encode(f"{kept} 19")]
    assert "lose their start" in caplog.text
    with pytest.raises(NumValueError, match="max_length is"):
        harness.loglikelihood(requests(("it", " 1" * room)))


def test_an_adapter_with_its_own_row_in_a_tied_output_layer(make_backbone, make_model, tokenizer):
    peft = pytest.importorskip("peft")
    model = make_model(make_backbone(tie_word_embeddings=True))
    rows = {"backbone.lm_head": [model.config.num_token_id]}
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    expected = numvalue.score(model, tokenizer, ["12 + 7 ="], [" 19"])

    ((total, _),) = NumValueLM(model, tokenizer).loglikelihood(requests(("12 + 7 =", " 19")))

    assert [total] == pytest.approx(expected)


def test_an_option_that_would_be_ignored_is_refused(make_model, tokenizer):
    with pytest.raises(NumValueError, match="no option peft"):
        NumValueLM(make_model(), tokenizer, peft="adapter")


@pytest.mark.parametrize(
    ("context", "until", "written", "answer", "steps"),
    [
        ("12 + 7 = ", " ", " 19 more", "19", 5),
        ("12 + 7 =  ", "@", "  19", "19", 9),
        ("12 + 7 = ", "@", "xy", "y", 9),  # the space is written, whatever the model prefers
        ("List:", "\n2.", "1. a\n2. b c d e f", "1. a", 10),
    ],
)
def test_an_answer_continues_the_whole_context_and_ends_at_its_stop_string(
    make_model, tokenizer, context, until, written, answer, steps
):
    model, tokens, calls = make_model(), tokenizer.encode(written), []

    def prefer(layer, args, logits):
        calls.append(tokens[len(calls)] if len(calls) < len(tokens) else tokenizer.eos_token_id)
        bonus = torch.zeros(logits.shape[-1])
        bonus[tokenizer.convert_tokens_to_ids("Ġ")] = 100
        bonus[calls[-1]] = 200
        return logits + bonus

    model.get_output_embeddings().register_forward_hook(prefer)

    found = NumValueLM(model, tokenizer).generate_until(requests((context, {"until": [until], "max_gen_toks": 20})))

    assert found == [answer] and len(calls) <= steps


def test_an_automatic_batch_size_is_probed_at_the_requests_length(make_model, tokenizer):
    model, widths = make_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))

    NumValueLM(model, tokenizer, batch_size="auto", max_batch_size=2).loglikelihood(requests(("12 + 7 =", " 19")))

    assert max(widths) == len(tokenizer.encode("12 + 7 = 19"))
