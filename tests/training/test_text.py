"""Raw text: its files, its blocks, and a run on it."""

import json
import math
from pathlib import Path
from random import Random

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError
from numvalue.data import records
from numvalue.data.corpus import Corpus, holds_text, pools
from numvalue.data.overlap import count_seen
from numvalue.inference.documents import pack, tokenized
from numvalue.tokenization.tokenizer import add_number_rule
from numvalue.training import text_blocks, text_job
from numvalue.training.recipe_files import load_recipe

COLUMNS = ("prompt", "completion")
RNG = Random(0)
STORIES = [
    " ".join(
        f"Crate {RNG.randrange(999)} weighs {RNG.uniform(-99, 9999):,.2f} kg, née €." for _ in range(RNG.randint(1, 5))
    )
    for _ in range(120)
]


def texts(path, column="text"):
    return [each.text for pool in pools(Corpus(Path(path), column).passages(), 10**9) for each in pool]


@pytest.fixture
def recipe(tiny_recipe):
    pd.DataFrame({"text": STORIES}).to_json("stories.jsonl", orient="records", lines=True)
    tiny_recipe["data"] = {"file": "stories.jsonl", "block_size": 48}
    tiny_recipe["backbone"]["max_vocab_size"] = 300
    return tiny_recipe


def test_each_kind_of_file_gives_the_same_documents(recipe):
    table, folder = pd.DataFrame({"id": range(len(STORIES)), " Text": STORIES}), Path("folder/inner")
    table.to_parquet("a.parquet", row_group_size=50)
    table.to_csv("a.csv", sep=";", encoding="cp1252", index=False)
    table.to_json("a.json", orient="records")
    folder.mkdir(parents=True)
    for at, story in enumerate(STORIES):
        (folder / f"{at:03}.txt").write_text(story, encoding=("utf-8", "utf-8-sig", "utf-16")[at % 3])
    (folder / "._000.txt").write_bytes(b"\0\5")

    for name in ("stories.jsonl", "a.parquet", "a.csv", "a.json", "folder"):
        assert holds_text(Path(name), COLUMNS) and texts(name) == STORIES


def test_prompts_and_completions_stay_a_table(tmp_path):
    table = pd.DataFrame({"prompt": ["1 + 1 ="], "completion": [2], "text": ["a note"]})
    table.to_csv(tmp_path / "a.txt", sep="\t", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)

    for name in ("a.txt", "a.parquet", "a.jsonl"):
        assert not holds_text(tmp_path / name, COLUMNS)
        assert numvalue.data.read(tmp_path / name) == [numvalue.data.Example("1 + 1 =", "2")]


@pytest.mark.parametrize("between", ["\r\n", " "])
def test_a_long_file_comes_in_passages_that_cut_no_number(tmp_path, between):
    (tmp_path / "a.txt").write_bytes(between.join(STORIES * 3).encode())
    whole = between[-1].join(STORIES * 3)

    passages = list(Corpus(tmp_path / "a.txt").passages())

    assert len(passages) > 5 and [each.ends for each in passages] == [False] * (len(passages) - 1) + [True]
    assert texts(tmp_path / "a.txt") == [whole]
    found = [number.text for each in passages for number in numvalue.find_numbers(each.text)]
    assert found == [number.text for number in numvalue.find_numbers(whole)]


@pytest.fixture(scope="module")
def tokenizers(base_tokenizer):
    return base_tokenizer, add_number_rule(base_tokenizer)[0]


@settings(max_examples=40)
@given(st.lists(st.text("0123456789.,- ab€", min_size=1, max_size=40), min_size=1, max_size=6), st.integers(2, 30))
def test_blocks_predict_each_token_once_and_split_only_a_number_that_fills_one(tokenizers, documents, size):
    for tokenizer in tokenizers:
        encoded = list(tokenized(documents, tokenizer))
        blocks = list(pack(encoded, size))
        rows = [row for block in blocks for row in block]

        assert [token for row in rows for token in row.completion] == sum((each.ids[1:] for each in encoded), [])  # noqa: RUF017
        assert all(sum(len(row.prompt + row.completion) for row in block) <= size for block in blocks)
        numbers = [
            int(at * 99 + each) if each >= 0 else -1 for at, own in enumerate(encoded) for each in own.numbers[1:]
        ]
        if 2 * max([numbers.count(each) for each in numbers if each >= 0], default=0) < size:
            done = 0
            for row in rows[:-1]:
                done += len(row.completion)
                assert numbers[done] < 0 or numbers[done] != numbers[done - 1]


def test_a_numbers_tokens_are_its_num_its_space_and_its_own(tokenizers):
    plain, marked = tokenizers

    for tokenizer, num in ((plain, ""), (marked, "<num>")):
        (found,) = tokenized(["é -1,250.5 mp3 7/8"], tokenizer)
        spelled = [tokenizer.decode([id_ for id_, own in zip(*found[:2], strict=True) if own == at]) for at in range(3)]
        assert spelled == [f"{num} -1,250.5", f"{num} 7", f"{num}8"] and found.number_bytes == 12


def test_packing_wastes_under_two_percent(tokenizers):
    documents = list(tokenized(STORIES * 5, tokenizers[1]))

    blocks = list(pack(documents, 1024))[:-1]

    assert sum(len(row.completion) for block in blocks for row in block) / len(blocks) / 1024 > 0.98


@pytest.mark.parametrize("method", [{"name": "plain"}, {"encoder": "mlp", "place_attention": True}])
def test_a_run_learns_the_text_and_eval_repeats_its_score(recipe, cli, method):
    changes = {"method": method, "training.max_steps": 30, "training.eval_steps": 15, "training.save_strategy": "no"}
    run = numvalue.train(recipe, out="run", overrides=changes)

    held, results = texts("run/test-text.jsonl"), run.results
    assert set(held) < set(STORIES) and 0.1 <= sum(map(len, held)) / sum(map(len, STORIES)) < 0.13
    singly = [numvalue.perplexity(run.model, run.tokenizer, text, window=48) for text in held]
    assert results["log_likelihood"] == pytest.approx(sum(each["log_likelihood"] for each in singly), rel=1e-4)
    assert results["perplexity"] < 0.2 * len(run.tokenizer)
    assert results["number_bits_per_byte"] > results["bits_per_byte"] > results["other_bits_per_byte"]
    bits = results["number_bits_per_byte"] * results["number_bytes"]
    bits += results["other_bits_per_byte"] * (results["bytes"] - results["number_bytes"])
    assert bits == pytest.approx(-results["log_likelihood"] / math.log(2))
    assert (
        "eval_bits_per_byte" in Path("run/log.jsonl").read_text()
        and "bits_per_byte" in Path("run/README.md").read_text()
    )
    assert json.loads(cli("eval", "run", "--json").out) | {"seen_in_training": 0} == pytest.approx(results)
    assert (
        json.loads(cli("eval", "run", "--perplexity", "stories.jsonl", "--limit", "3", "--json").out)["documents"] == 3
    )


def test_training_sees_each_document_once_an_epoch_and_none_that_is_held_out(recipe, monkeypatch):
    seen, collate = [], text_blocks.BlockCollator.__call__
    monkeypatch.setattr(
        text_blocks.BlockCollator, "__call__", lambda self, blocks: seen.extend(blocks) or collate(self, blocks)
    )
    changes = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no"}
    changes |= {"train_sampling_strategy": "sequential", "eval_strategy": "no"}

    run = numvalue.train(recipe, out="run", overrides={"training": changes, "data.block_size": None})

    ids = [token for block in seen[:-1] for row in block for token in row.completion]  # the last checks the outputs
    trained = run.tokenizer.decode(ids).replace("<num>", "").split("<eos>")
    assert trained == [each for each in STORIES if each not in texts("run/test-text.jsonl")] + [""]
    assert max(sum(len(row.prompt + row.completion) for row in block) for block in seen) == 256  # the context


def test_a_run_resumes_exactly_without_packing_its_past_and_two_processes_equal_one(recipe, launch):
    recipe["training"].update(max_steps=12, save_steps=6, lr_scheduler_type="constant", eval_strategy="no")
    recipe["training"].pop("muon")
    small = "import numvalue.training.text_blocks as t; t._POOL, t._POOL_BLOCKS = 500, 1\n"
    telling = "packed = t.TextBlocks._packed\n"
    telling += "t.TextBlocks._packed = lambda *given: print('pool', given[2]) or packed(*given)"

    launch("train", "tiny.yaml", "--out", "whole", before=small)
    launch("train", "tiny.yaml", "--out", "parts", "--max-steps", 6, before=small)
    (resumed,) = launch("train", "--out", "parts", "--resume", "--max-steps", 12, before=small + telling)
    launch(
        "train",
        "tiny.yaml",
        "--out",
        "two",
        "--set",
        "training.per_device_train_batch_size=2",
        before=small,
        processes=2,
    )

    weights = {name: load_file(f"{name}/model.safetensors") for name in ("whole", "parts", "two")}
    assert_close(weights["parts"], weights["whole"], rtol=0, atol=0)
    assert "pool" in resumed.out and "pool 0\n" not in resumed.out
    assert_close(weights["two"], weights["whole"], rtol=1e-3, atol=1e-3)
    scores = [json.loads(Path(name, "results.json").read_text()) for name in ("whole", "two")]
    assert scores[1] == pytest.approx(scores[0], rel=1e-3)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_rows(name, stories):
    Path(name).write_text("".join(json.dumps({"text": each}) + "\n" for each in stories))
    return name


@pytest.mark.usefixtures("datasets")
def test_a_streamed_dataset_trains_as_its_files_do_and_is_not_resumed_once_changed(recipe):
    files = [write_rows("a.jsonl", STORIES[:70]), write_rows("b.jsonl", STORIES[70:])]
    recipe["training"].update(max_steps=2, train_sampling_strategy="sequential", eval_strategy="no")
    sources = {"a": {"dataset": {"path": "json", "data_files": files}}, "b": {"file": files}}

    runs = [
        numvalue.train(recipe, out=out, overrides={"data": data | {"block_size": 48}}) for out, data in sources.items()
    ]

    assert runs[0].results == runs[1].results
    assert "format_version: 2" in Path("a/recipe.yaml").read_text()
    write_rows("b.jsonl", STORIES[71:])
    for out in sources:
        with pytest.raises(NumValueError, match="has changed since"):
            numvalue.train(out=out, resume=True, overrides={"training.max_steps": 3})


class EachWorker(torch.utils.data.IterableDataset):
    def __init__(self, *corpora):
        self.corpora = corpora

    def __iter__(self):
        return ([each.text for each in corpus.passages()] for corpus in self.corpora)


@pytest.mark.usefixtures("datasets")
def test_each_worker_of_a_loader_reads_the_whole_stream(recipe):
    parts = [write_rows("a.jsonl", STORIES[:70]), write_rows("b.jsonl", STORIES[70:])]
    corpora = [Corpus({"path": "json", "data_files": each, "split": "train"}) for each in (parts, "stories.jsonl")]

    loader = torch.utils.data.DataLoader(EachWorker(*corpora), None, num_workers=2, multiprocessing_context="fork")

    assert list(loader) == [STORIES] * 4


def test_test_text_that_is_also_trained_on_is_counted_wherever_it_was_cut(recipe, caplog):
    lines = [f"Line {number} has {number * 37 % 101} words." for number in range(800)]
    files = {"train": lines[:400], "inside": lines[150:220], "other": lines[400:], "twice": lines * 2}
    for name, some in files.items():
        Path(f"{name}.txt").write_text("\n".join(["Chapter 1", *some]))

    def seen(data, test=None):
        caplog.clear()
        count = text_job.TextJob(load_recipe(recipe, {"data.file": data, "eval.file": test})).seen
        assert ("flatter the score" in caplog.text) == (count > 0)
        return count

    assert seen("train.txt", "inside.txt") == seen(write_rows("rows.jsonl", lines), "inside.txt") == 1
    assert seen("train.txt", "other.txt") == seen(["train.txt", "other.txt"]) == 0
    assert seen("twice.txt") > 0
    assert count_seen([" ".join(lines[150:220]), " ".join(lines[400:])], [" ".join(lines[:400])]) == 1


def test_a_run_parses_a_json_file_and_tokenizes_its_first_pool_once(recipe, monkeypatch):
    calls = []
    for module, name in ((records, "parse_json"), (text_job, "tokenized"), (numvalue.eval.report, "save")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: calls.append(real.__name__) or real(*given))
    Path("a.json").write_text(json.dumps([{"text": each} for each in STORIES]))

    numvalue.train(recipe, out="run", overrides={"data.file": "a.json", "training": {"max_steps": 1, "use_cpu": True}})

    assert calls == ["parse_json", "tokenized", "save"]


def test_documents_get_rows_of_their_own_where_packed_ones_would_see_each_other(recipe, monkeypatch):
    made, collate = [], text_blocks.BlockCollator.__call__
    monkeypatch.setattr(text_blocks.BlockCollator, "__call__", lambda *given: made.append(collate(*given)) or made[-1])
    stories = [f"Pi is 3.{'14159' * 8}.", "It is 3.", "No.", "Or 4."]
    mamba = {"model_type": "mamba", "config": {"hidden_size": 8, "num_hidden_layers": 1}}
    changes = {"backbone": mamba, "data.file": write_rows("a.jsonl", stories), "eval.holdout": 0}

    run = numvalue.train(recipe, out="run", overrides={**changes, "data.block_size": 128, "training.max_steps": 2})

    rows = run.tokenizer.batch_decode(made[0]["input_ids"], skip_special_tokens=True)
    assert sorted(rows) == sorted(stories) and "fallback_count" in Path("run/log.jsonl").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.block_size": 999}, "context holds 256"),
        ({"data.text_column": "body"}, "line 1: there is no 'body', only 'text'"),
        ({"data.file": "named.jsonl"}, "name its column in data.text_column"),
        ({"data.file": "listed.jsonl"}, "line 2: 'text' is"),
        ({"data.file": "short.txt"}, "too short to hold some out"),
        ({"data.file": "empty.txt"}, "has no text"),
        ({"data.file": "nothing"}, "has no file that ends in"),
        ({"data.file": "short.txt", "eval.holdout": 0, "method.overflow": "error"}, "short.txt: .* 40 integer digits"),
        ({"data.file": ["short.txt", "questions.csv"]}, "mixes raw text"),
        ({"data.file": ["short.txt", "./short.txt"]}, "stands twice"),
        ({"data.file": []}, "name a file, or a list"),
        ({"eval.file": "questions.csv"}, "is scored on raw text"),
        ({"method": {"name": "xval"}}, "needs prompts and completions"),
        ({"training.metric_for_best_model": "exact_match"}, "Raw text has no exact_match"),
        ({"data": {"dataset": {"path": "json"}}, "training.max_steps": -1}, "set training.max_steps"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(recipe, changes, message):
    Path("listed.jsonl").write_text('{"text": "a"}\n{"text": ["b"]}\n')
    Path("named.jsonl").write_text('{"content": "a"}\n')
    Path("short.txt").write_text("1" * 40)
    Path("empty.txt").touch()
    Path("nothing").mkdir()
    Path("questions.csv").write_text("prompt,completion\na,b\n")

    with pytest.raises(NumValueError, match=message):
        numvalue.train(recipe, out="run", overrides=changes)
    assert not Path("run").exists()


def test_a_checkpoint_keeps_the_window_and_a_longer_schedule_gets_a_warning(recipe, cli, caplog):
    numvalue.train(recipe, out="run", overrides={"training.max_steps": 3})
    assert "unbroken" not in caplog.text

    assert "windows of 48 " in cli("eval", "run/checkpoint-3", "--perplexity", "stories.jsonl", "--limit", "1").out
    assert "a run of 3 steps" in cli("train", "--out", "run", "--resume", "--max-steps", "4").err


def test_a_changed_folder_is_not_resumed(recipe):
    Path("folder").mkdir()
    Path("stories.jsonl").rename("folder/a.jsonl")
    numvalue.train(recipe, out="run", overrides={"data.file": "folder", "training.max_steps": 1})
    Path("folder/b.txt").write_text("More.")

    with pytest.raises(NumValueError, match="has changed"):
        numvalue.train(out="run", resume=True)
