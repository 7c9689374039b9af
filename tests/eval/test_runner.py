import json

import pytest
import torch
from rich.console import Console
from transformers import PreTrainedConfig

import numvalue
from numvalue import NumValueError
from numvalue.data import Example, nupa, read
from numvalue.eval import report
from numvalue.inference.rows import encode
from numvalue.training.data import Collator

ADD, MAX = "add_Integer_Integer_Integer", "max_Integer_Integer_Integer"
SUMS = [Example("1 + 2 =", " 3", task=ADD, length=1), Example("12 + 7 = ", "19", task=ADD, length=2)]


def record(task, length, right):
    scores = {"exact_match": right, "digit_match": float(right), "dlength": 0}
    return {"task": task, "completion": "x", "length": length, "finished": True, "prediction": "1", **scores}


def shown(results):
    console = Console(width=80)
    with console.capture() as capture:
        console.print(report.table(results))
    return " ".join(capture.get().split())


def test_scores_come_from_what_the_model_writes(make_model, tokenizer, tmp_path):
    model = make_model().train()
    batch = Collator(0)(encode(SUMS, tokenizer, model.config))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    results = numvalue.evaluate(model, tokenizer, [*SUMS, Example("1 + 2 =", " 4")], out=tmp_path / "out")

    assert [each["generated"] for each in results["predictions"]] == [" 3", " 19", " 3"]
    assert (results["exact_match"], results["by_task"][ADD]["exact_match"]) == (pytest.approx(2 / 3), 1)
    assert json.loads((tmp_path / "out/results.json").read_text()) == report.without_predictions(results)
    assert read(tmp_path / "out/predictions.jsonl")[:2] == SUMS
    assert numvalue.complete(model, tokenizer, ["12 + 7 = ", "1 + 2 ="]) == [" 19", " 3"]
    assert model.training
    with pytest.raises(NumValueError, match="is in use"):
        numvalue.evaluate(model, tokenizer, SUMS, out=tmp_path / "out")


def test_a_prompts_last_space_moves_to_the_completion(make_model, tokenizer):
    spaced, clean = encode([Example("5 + 7 = ", "12"), Example("5 + 7 =", " 12")], tokenizer, make_model().config)

    assert spaced == clean
    assert tokenizer.decode(spaced.completion) == "<num> 12<eos>"


def test_rows_have_the_tokenizers_own_ids_whatever_it_was_last_asked(tokenizer):
    examples = nupa.generate(per_length=1, max_length=3)
    tokenizer(["1", "1 + 2"], padding=True, truncation=True, max_length=3)

    rows = encode(examples, tokenizer, PreTrainedConfig())

    assert rows == [
        (tokenizer.encode(each.prompt), [*tokenizer.encode(each.completion), tokenizer.eos_token_id], (), 0)
        for each in examples
    ]


def test_predictions_do_not_depend_on_the_batch_even_near_the_context(make_backbone, base_tokenizer):
    plain = make_backbone("gpt2", max_position_embeddings=40)
    examples = [Example("x" * width, "1" * digits) for width, digits in [(35, 1), (2, 12), (20, 3), (3, 1)]]

    alone, together = (numvalue.evaluate(plain, base_tokenizer, examples, batch_size=size) for size in (1, 4))

    assert alone == together
    assert alone["unfinished"] > 0


def test_a_row_that_does_not_fit_is_named(make_model, tokenizer):
    model = make_model(encoder="mlp")

    with pytest.raises(NumValueError, match=r"f.csv, line 3: the row has 303 tokens.*holds 256"):
        numvalue.evaluate(model, tokenizer, [Example("x" * 300, "1", origin="f.csv, line 3")])
    long = [Example("1" * 40, "1", origin="f.csv, line 4")]
    with pytest.raises(NumValueError, match=r"f.csv, line 4: .* 40 integer digits"):
        numvalue.evaluate(model, tokenizer, long)
    model.config.overflow = "fallback"
    assert numvalue.evaluate(model, tokenizer, long)["fallback_count"] == 1


def test_the_data_can_be_narrowed_and_short_seen_prompts_are_flagged(make_model, tokenizer, caplog):
    model = make_model()
    data = nupa.generate(tasks=[MAX, "max_hard_Integer_Integer_Integer"], max_length=3, per_length=3, split="train")

    results = numvalue.evaluate(model, tokenizer, data, tasks="base", min_length=2, max_length=2, per_length=2)

    assert [(each["task"], each["length"]) for each in results["predictions"]] == [(MAX, 2)] * 2
    assert results["items_offered"] == 18
    assert "2 items of length 1 or 2 lie in NUPA's training split" in caplog.text
    with pytest.raises(NumValueError, match="None of the 18 examples has a length of 9 or more: theirs are 1 to 3"):
        numvalue.evaluate(model, tokenizer, data, min_length=9)
    with pytest.raises(NumValueError, match=f"has the task add. Name one of theirs, such as '{MAX}'"):
        numvalue.evaluate(model, tokenizer, data, tasks="add")


def test_data_of_the_wrong_type_is_named(make_model, tokenizer):
    model = make_model()

    with pytest.raises(NumValueError, match=r"data\[1\] is of type dict, not an Example"):
        numvalue.evaluate(model, tokenizer, [SUMS[0], {"prompt": "1 + 1 =", "completion": " 2"}])
    with pytest.raises(NumValueError, match="completion must be a string, not of type int"):
        numvalue.evaluate(model, tokenizer, [Example("1 + 1 =", 2)])
    with pytest.raises(NumValueError, match="prompt must be a string, not of type float"):
        numvalue.complete(model, tokenizer, [1.5])


def test_the_official_buckets_and_levels():
    records = [record(task, length, int(length <= 9)) for task in (ADD, MAX) for length in range(1, 22)]

    results = report.summarize(records)

    short, long = (results["by_task"][task] for task in (ADD, MAX))
    assert {name: means["items"] for name, means in short["by_bucket"].items()} == {
        "S": 4,
        "M": 4,
        "L": 6,
        "XL": 6,
    }
    assert {name: means["items"] for name, means in long["by_bucket"].items()} == {"S": 10, "M": 10, "L": 1}
    assert long["greatest_length"] == {"well_learned": 9, "has_performance": 9}
    assert "max Integer 0.90 0.00 0.00 0.429" in shown(results)


@pytest.mark.parametrize("lengths", [3, 30])
def test_a_users_label_stays_text_in_the_table(lengths):
    records = [record(task, length, 1) for task in ("[red]x[/]", "a\x1b[2Jb") for length in range(lengths)]

    text = shown(report.summarize(records))

    assert "[red]x[/] 1.00" in text
    assert "\x1b" not in text
