import copy
import csv
import json

import pytest
import torch
from transformers import AutoTokenizer, PreTrainedConfig

import numvalue
from numvalue import NumValueError
from numvalue.data import Example, read
from numvalue.inference.rows import encode
from numvalue.tokenization.tokenizer import add_number_rule
from numvalue.training.data import Collator

TAGGED = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
SPACED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# As Qwen3's: only the last answer has a block for thoughts.
THINKING = TAGGED.replace("{{ m.content", "{% if loop.last and m.role == 'assistant' %}<hm>{% endif %}{{ m.content")


def talk(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


MESSAGES = talk("12 + 7 = 19?", "19", "and 3 more?", "22 it is")


def chatty(tokenizer, template=TAGGED):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture
def make_pair(make_backbone, base_tokenizer):
    def make(template=TAGGED):
        tokenizer = chatty(base_tokenizer, template)
        return numvalue.attach(make_backbone(vocab_size=len(tokenizer)), tokenizer, encoder_size=16)

    return make


def labelled(batch, tokenizer):
    return tokenizer.decode(batch["labels"][batch["labels"] != -100])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TAGGED, "<num>19<end><num>22 it is<end>"),
        (SPACED, "<num> 19<num> 22 it is{eos}"),
        (THINKING, "<num>19<end><hm><num>22 it is<end>"),
    ],
)
def test_the_assistants_turns_are_labelled_and_the_users_numbers_given(make_pair, template, expected):
    model, tokenizer = make_pair(template)

    batch = Collator(0)(encode([Example.from_messages(MESSAGES)], tokenizer, model.config))

    assert labelled(batch, tokenizer) == expected.format(eos=tokenizer.eos_token)
    assert (
        batch["input_ids"][0, :-1].tolist()
        == tokenizer.apply_chat_template(MESSAGES)["input_ids"][: batch["input_ids"].shape[1] - 1]
    )
    given = model(**batch, output_number_states=True).number_states.given
    assert given.tolist() == [True, True, True, False, True, False]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("template", "expected"),
    [(None, "<num>19<|im_end|><num>22 it is<|im_end|>"), (SPACED, "<num> 19<num> 22 it is<|im_end|>")],
)
def test_smollm2s_tokenizer(template, expected):
    tokenizer, _ = add_number_rule(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokenizer.chat_template = template or tokenizer.chat_template

    batch = Collator(0)(encode([Example.from_messages(MESSAGES)], tokenizer, PreTrainedConfig()))

    assert labelled(batch, tokenizer) == expected


def test_a_template_that_hides_a_turns_first_number_is_pointed_out(make_pair):
    with pytest.warns(UserWarning, match="gets no <num>"):
        numvalue.score(*make_pair(TAGGED.replace("]\n", "]")), [MESSAGES[:1]], ["19"])


@pytest.mark.filterwarnings("error:This chat template")
def test_score_takes_a_conversation(make_pair):
    model, tokenizer = make_pair()
    text = tokenizer.apply_chat_template(MESSAGES[:3], add_generation_prompt=True, tokenize=False)

    assert numvalue.score(model, tokenizer, [MESSAGES[:3]], ["22"]) == numvalue.score(model, tokenizer, [text], ["22"])


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "needs a chat template"), ("{{ raise_exception('no way') }}", r"here: the chat template refuses it \(no")],
)
def test_a_missing_or_refusing_template_is_named(make_pair, template, message):
    with pytest.raises(NumValueError, match=message):
        numvalue.evaluate(*make_pair(template), [Example.from_messages(MESSAGES, origin="here")])


def test_each_layout_of_a_conversation_reads_the_same(tmp_path):
    parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]
    records = [
        {"messages": MESSAGES, "prompt": "a copy, as some data sets have"},
        {"Messages": parts},
        {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]},
        {"prompt": MESSAGES[:3], "completion": MESSAGES[3]["content"]},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(MESSAGES)]])

    assert read(tmp_path / "a.jsonl") + read(tmp_path / "a.csv") == [Example.from_messages(MESSAGES)] * 5


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": MESSAGES[:3]}, "End with a question and one answer"),
        ({"messages": "hello"}, "Give a list of turns"),
        ({"messages": [{"from": "human", "value": "1"}]}, "turn 1 is .* Give it a role and a content"),
        ({"messages": [MESSAGES[0], {**MESSAGES[1], "tool_calls": [{}]}]}, "turn 2 has tool_calls"),
        ({"messages": MESSAGES, "tools": [{}]}, "has tools"),
        ({"messages": talk("1?", " ")}, "turn 2 is empty"),
        ({"messages": [{"role": "human", "content": "1?"}, MESSAGES[1]]}, "turn 1 has the unknown role 'human'"),
        ({"question": "1?"}, "there is no 'answer'"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_line(tmp_path, record, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))

    with pytest.raises(NumValueError, match=f"line 1.*{message}"):
        read(tmp_path / "a.jsonl")


def test_a_recipe_learns_conversations_and_the_commands_answer_them(tiny_recipe, base_tokenizer, tmp_path, cli):
    chatty(base_tokenizer).save_pretrained("tokenizer")
    records = [{"messages": MESSAGES}, {"question": "3 + 4?", "answer": "#### 7"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    training = {"max_steps": 60, "learning_rate": 0.01, "eval_steps": 60, "save_strategy": "no", "use_cpu": True}
    recipe = {
        **tiny_recipe,
        "data": {"file": "a.jsonl", "chat": True},
        "eval": {"file": "a.jsonl"},
        "training": training,
    }

    run = numvalue.train(recipe, out="run", overrides={"backbone.tokenizer": "tokenizer"})

    assert [each["generated"] for each in run.results["predictions"]] == ["22 it is", "#### 7"]
    assert (run.results["exact_match"], run.results["unfinished"]) == (1, 0)
    with torch.no_grad():
        loss = run.model(**Collator(0)(encode(read("run/predictions.jsonl"), run.tokenizer, run.model.config))).loss
    logged = map(json.loads, (tmp_path / "run/log.jsonl").read_text().splitlines())
    assert [each["eval_loss"] for each in logged if "eval_loss" in each] == pytest.approx([loss.item()], rel=1e-3)
    for arguments, expected in [
        (["eval", "run"], "exact_match 1.000"),
        (["eval", "run", "--data", "a.jsonl"], "exact_match 1.000"),
        (["generate", "run", "3 + 4?", "--chat"], "#### 7\n"),
        (["generate", "run", "3 + 4?"], "#### 7\n"),
    ]:
        assert expected in cli(*arguments).out
    bare = numvalue.complete(run.model, run.tokenizer, ["3 + 4?"])[0].strip()
    assert cli("generate", "run", "3 + 4?", "--no-chat").out.strip() == bare != "#### 7"
