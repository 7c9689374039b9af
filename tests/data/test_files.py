import tracemalloc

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
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", f"[{','.join(JSONL.splitlines())}]"),
    ],
)
def test_files_as_people_save_them_keep_every_row_and_spelling(read_file, name, content):
    assert read_file(name, content) == EXPECTED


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
        ("a.jsonl", "[1, 2]", "line 1: expected an object"),
        ("a.jsonl", f'{{"prompt": "x", "completion": 1, "task": "{ADD}"}}', "needs a 'length'"),
        ("a.jsonl", "\n", "holds no examples"),
        ("a.csv", CSV + "a,1,000\n", "line 5: 3 fields, but the header has 2"),
        ("a.csv", CSV + '"two\nlines",1\nlonely\n', "line 7: there is no 'completion'"),
        ("a.csv", CSV + "a,\n", "line 5: 'completion' is"),
        ("a.csv", CSV + '"open,1\nb,2\n', "line 5: not valid CSV"),
        ("a.csv", "input,output\na,1\n", "line 1 is 'input,output'.*prompt_column"),
        ("a.csv", "prompt,completion,Prompt\na,1,b\n", "two columns are named 'prompt'"),
        ("a.csv", CSV + "completion,prompt\n2,b\n", "line 5 is a second header"),
        ("a.csv", "prompt,completion,\nAdd 1,000 and 2,1002\n", "3 fields, but the header has 2"),
        ("a.jsonl", b"\n" * 10_000 + JSONL.encode("cp1252"), "line 10001: this is not UTF-8"),
        ("a.xlsx", "", "ends in .jsonl"),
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
def test_a_file_is_not_held_beside_its_examples(tmp_path, name):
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
