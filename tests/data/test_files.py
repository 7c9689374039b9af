import json
import tracemalloc

import pandas as pd
import pytest

from numvalue import NumValueError
from numvalue.data import Example, nupa, read

EXPECTED = [Example("price, in €:", "1.50"), Example("agent", "007"), Example("12", "1e3")]
CSV = 'prompt,completion\n"price, in €:",1.50\nagent,007\n12,1e3\n'
JSONL = (
    '{"prompt": "price, in €:", "completion": 1.50}\n'
    '{"prompt": "agent", "completion": "007", "id": 4}\n'
    '{"prompt": 12, "completion": 1e3}\n'
)
FRAME = pd.DataFrame({"prompt": ["price, in €:", "agent", "12"], "completion": ["1.50", "007", "1e3"]})
ADD = "add_Integer_Integer_Integer"


@pytest.fixture
def read_file(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(tmp_path / name, **options)

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.replace("agent", "\ufeffPrompt,Completion\nagent")),
        ("a.csv", "My data\n\n" + CSV.replace("agent", ",\n\nagent") + "\n\n"),
        ("a.csv", CSV.replace("agent", "prompt,completion\nagent").replace("007", "007,,")),
        ("a.csv", " Completion ;PROMPT;id\n1.50;price, in €:;1\n007;agent;2\n1e3;12;3"),
        ("a.csv", 'prompt, completion\n"price, in €:", 1.50\nagent, "007"\n12, 1e3\n'),
        ("a.tsv", "prompt\tcompletion\nprice, in €:\t1.50\nagent\t007\n12\t1e3\n"),
        ("a.txt", "prompt\tcompletion\r\nprice, in €:\t1.50\r\nagent\t007\r\n12\t1e3".encode("utf-16")),
        ("a.jsonl", JSONL),
        ("a.jsonl", JSONL.encode("cp1252")),
        ("a.json", JSONL.encode("utf-16")),
        ("a.jsonl", FRAME.to_json(orient="records", indent=2)),
        ("a.json", f'{{"version": 1, "data": [{",".join(JSONL.splitlines())}]}}'),
        ("a.json", json.dumps(FRAME.to_dict("list"))),
        *(("a.json", FRAME.to_json(orient=each)) for each in ("columns", "index", "split", "table", "records")),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", f"[{','.join(JSONL.splitlines())}]"),
    ],
)
def test_files_as_people_save_them_keep_every_row_and_spelling(read_file, name, content):
    assert read_file(name, content) == EXPECTED


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        *((each, "utf-8") for each in ("Rent is €700", "January −12", "£4", "Zürich", "Коробка", "한국 7", "5 × 7 😀")),
        *((each, "cp1252") for each in ("Rent is €700", "£4", "Zürich", "Sí – 3")),
        *(("5 × 7 😀", each) for each in ("utf-16", "utf-8-sig")),
    ],
)
def test_a_file_reads_as_it_was_written_wherever_the_sample_ends(read_file, monkeypatch, prompt, encoding):
    content = ("prompt,completion\n" + f"{prompt},1\n" * 9).encode(encoding)

    for size in (*range(60, 90, 2), 1 << 22):
        monkeypatch.setattr("numvalue.data.text._SAMPLE", size)
        assert read_file("a.csv", content) == [Example(prompt, "1")] * 9


def test_other_column_names_line_breaks_and_labels(read_file):
    table = read_file("a.csv", 'q,a,task,length\n"two\nlines",NA,mine,long\n', prompt_column="q", completion_column="a")
    lines = read_file("a.jsonl", '{"prompt": "a\u2028b", "completion": " 1"}')

    assert table == [Example("two\nlines", "NA", task="mine")]
    assert lines == [Example("a\u2028b", " 1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "x", \n', "line 4, column 17: not valid JSON"),
        ("a.jsonl", JSONL + '\n{"prompt": "x"}', "line 5: there is no 'completion', only 'prompt'"),
        ("a.jsonl", '{"prompt": "x", "completion": null}', "line 1: 'completion' is 'null'"),
        ("a.jsonl", '{"prompt": "x", "completion": NaN}', "line 1: 'completion' is 'NaN'"),
        (
            "a.jsonl",
            '{"prompt": "x", "completion": 1, "completion": 2}',
            "line 1: the key 'completion' stands twice",
        ),
        ("a.jsonl", "[1, 2]", "record 1: expected an object"),
        ("a.jsonl", f'{{"prompt": "x", "completion": 1, "task": "{ADD}"}}', "needs a 'length'"),
        ("a.jsonl", "\n", "holds no examples"),
        ("a.csv", CSV + "a,1,000\n", "line 5: 3 fields, but the header has 2"),
        ("a.csv", CSV + '"two\nlines",1\nlonely\n', "line 7: the row ends before its 'completion'"),
        ("a.csv", CSV + "a,\n", "line 5: 'completion' is empty"),
        ("a.csv", CSV + "a,#N/A\n", "line 5: 'completion' is #N/A, the error of a spreadsheet"),
        ("a.jsonl", '{"prompt": "#DIV/0!", "completion": 1}', "line 1: 'prompt' is #DIV/0!"),
        ("a.jsonl", JSONL + r'{"prompt": "\ud83d", "completion": 1}', "line 4: .* is half of a character"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", '{"input": {"0": "a"}, "output": {"0": 1}}', "there is no 'prompt', only 'input', 'output'"),
        ("a.json", '{"prompt": ["a", "b"], "completion": [1]}', "its lists differ in length"),
        ("a.json", '{"train": [{"prompt": 1}], "test": [{"prompt": 2}]}', "records under 'train' and 'test'"),
        ("a.csv", CSV + '"open,1\nb,2\n', "line 5: not valid CSV"),
        ("a.csv", "input,output\na,1\n", "line 1 is 'input,output'.*prompt_column"),
        ("a.csv", "prompt,completion,Prompt\na,1,b\n", "two columns are named 'prompt'"),
        ("a.csv", CSV + "completion,prompt\n2,b\n", "line 5 is a second header"),
        ("a.csv", "prompt,completion,\nAdd 1,000 and 2,1002\n", "3 fields, but the header has 2"),
        ("a.csv", b"PK\x03\x04\x14\0\x06\0\xff", "is an Excel workbook or an archive"),
        ("a.csv", CSV.encode("utf-16-le"), "not text in one encoding"),
        ("a.csv", CSV.encode("utf-16")[:-1], "not text in one encoding"),
        ("a.xlsx", "", "uncompressed .jsonl"),
        ("a.json", '{"add": {}}', "'add' is not a NUPA task"),
        (
            "a.json",
            f'{{"{ADD}": {{"1": ["1 + 1 = 2", "1 + 1"]}}}}',
            "length 1, item 2: expected a text with one '='",
        ),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(read_file, name, content, message):
    with pytest.raises(NumValueError, match=f"{name}.*{message}"):
        read_file(name, content)


@pytest.mark.parametrize("name", ["items.json", "items.jsonl"])
def test_a_file_is_not_held_beside_its_examples(tmp_path, name, monkeypatch):
    monkeypatch.setattr("numvalue.data.text._SAMPLE", 10_000)  # a fixed cost, which only a far larger file would hide
    items = (Example(f"{'1' * 2000} + {n} =", " 1", task=ADD, length=n % 50) for n in range(2000))
    nupa.write(items, tmp_path / name)

    tracemalloc.start()
    try:
        examples = read(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert len(examples) == 2000
    assert peak < 2.3 * (tmp_path / name).stat().st_size


def test_a_write_that_fails_leaves_no_file(tmp_path):
    def items():
        yield Example("1 + 1 =", " 2")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nupa.write(items(), tmp_path / "items.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(NumValueError, match=r"gone\.csv: No such file"):
        read(tmp_path / "gone.csv")


@pytest.mark.parametrize(
    ("rows", "prompts"),
    [
        ('"Hello" has how many letters?\t5\n', ['"Hello" has how many letters?']),
        ('"Open\t1\nsix feet, 2"\t2\n', ['"Open', 'six feet, 2"']),
        ('"Say ""hi""\nnow"\t1\n', ['Say "hi"\nnow']),
    ],
)
def test_a_tsv_file_is_read_with_or_without_a_spreadsheets_quoting(read_file, rows, prompts):
    assert [each.prompt for each in read_file("a.tsv", "prompt\tcompletion\n" + rows)] == prompts


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("prompt;completion\na;1,250\nb;0,125\n", "line 3: '0,125' may have a decimal comma"),
        ("prompt;completion\na;1\u00a0250\n", "is read as several numbers"),
        ("prompt,completion\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("prompt;completion\na;1,250\nb;7\n", "line 2: '1,250' may have a decimal comma"),
        ('prompt,completion\na,"3,5"\n', "line 2: '3,5' may have a decimal comma"),
        ('prompt,completion\na,"1,250"\nb,None\nc,NA\n', ""),
        ("prompt;completion\nnext: 98,99,100,101;5\n", "line 2: '98,99,100,101' is read as '98 and 99100101'"),
        ("prompt;completion\n400,405,410,415,420 then;5\n", "is read as '400405410415420'"),
        ("prompt;completion\n$34,567,890,123,456.50 or 1,000,000,000,000,000 on days 4,5,6;5\n", ""),
    ],
)
def test_what_may_be_misread_gets_a_warning_and_an_amount_none(read_file, caplog, content, warning):
    read_file("a.csv", content)

    assert warning in caplog.text and bool(caplog.text) == bool(warning)
