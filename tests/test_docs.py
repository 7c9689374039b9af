import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

import numvalue
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.place_attention.digit_roles import DigitRoles, RoleReader
from numvalue.studies.study import Study
from numvalue.training.logs import logged
from numvalue.training.recipe_files import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
SHORT = "--max-steps 1 --set data.nupa.tasks=length --set eval.per_length=1 --set training.eval_strategy=no"
SHORT += " --set eval.longer_lengths=[] --set training.per_device_train_batch_size=4"
TOY_SIZE = {"train": SHORT, "compare": f"{SHORT} --seed 2", "data": "--per-length 1 --max-length 2"}
TOY_SIZE["fit"] = "--models 1 --max-steps 2"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def script(page):
    """A page's Python, but for what needs a hub to push to, which is in test_sharing.py."""
    return "\n".join(block for block in blocks(page, "python") if "USER/" not in block)


@pytest.mark.hub
def test_distilgpt2_learns_each_pages_row_and_a_new_process_gets_it_back(monkeypatch, capsys, launch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    for page in ("docs/models.md", "docs/lora.md"):
        torch.manual_seed(0)
        exec(script(page), names := {"__name__": "page"})
        assert "12.5 + 7 = 19.5" in capsys.readouterr().out.splitlines()

    assert names["trainer"].state.global_step == 1
    assert numvalue.complete(names["model"].merge_and_unload(), names["tokenizer"], ["12.5 + 7 ="]) == [" 19.5"]
    assert sum(path.stat().st_size for path in Path("my-adapter").iterdir()) < 15e6
    record = json.loads(Path("my-adapter/numvalue_adapter.json").read_text())
    assert (record["backbone"], len(record["revision"])) == ("distilbert/distilgpt2", 40)
    for name in ("my-model", "my-adapter"):
        assert launch("generate", name, "12.5 + 7 =")[0].out == "19.5\n"


def test_the_readmes_snippet_learns_and_prints_a_sum_and_its_score(capsys):
    toy = '"training.max_steps": 50, "training.per_device_train_batch_size": 16, "training.eval_strategy": "no", '
    toy += '"eval.longer_lengths": [], "backbone.config.num_hidden_layers": 2'
    snippet, _ = blocks("README.md", "python")

    exec(snippet.replace('"training.max_steps": 800', toy).replace("=100)", "=10)"), names := {})

    (shown,), (line, score) = blocks("README.md", "text"), capsys.readouterr().out.splitlines()
    question, answer = shown.splitlines()[0].split(" = ")
    assert line.startswith(f"{question} = ") and sum(map(int, question.split(" + "))) == int(answer)
    assert score == f"{names['results']['exact_match']:.0%} of the 20-digit sums are right"
    losses = [entry["loss"] for entry in logged(names["run"].folder) if "loss" in entry]
    assert losses[-1] < losses[0] / 2


def test_the_readme_attaches_and_opens_the_saved_model_with_from_pretrained():
    _, snippet = blocks("README.md", "python")
    stand_in = re.search(r'attach\("(.*?)"', snippet)[1]  # a folder of that name comes before the hub
    base = numvalue.build_tokenizer(["12.5 + 7 = 19.5"] * 10)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(base), **sizes)).save_pretrained(stand_in)
    base.save_pretrained(stand_in)

    exec(snippet, names := {})

    model, tokenizer, ids = names["model"], names["tokenizer"], names["batch"]["input_ids"]
    assert isinstance(model, numvalue.NumValueForCausalLM) and (ids == model.config.num_token_id).sum() == 3
    assert tokenizer.encode("12.5 + 7 = 19.5") == ids[0].tolist()


def test_the_numbers_pages_python_prints_what_the_page_shows(capsys):
    exec(script("docs/numbers.md"), {})

    assert [capsys.readouterr().out] == blocks("docs/numbers.md", "text")


def test_the_tutorial_gives_a_model_that_adds_and_that_the_serving_page_exports(cli, capsys):
    page = "docs/tutorial.md"
    (write, use), recipe = blocks(page, "python"), yaml.safe_load(*blocks(page, "yaml"))
    write = write.replace(",sub_Integer_Integer_Integer", "").replace(
        "max_length=7, hard_share=0.4", "min_length=2, max_length=2"
    )
    exec(write.replace("50_000", "4000").replace("=30", "=3").replace("=100", "=4"), {})
    recipe["training"].update(max_steps=300, per_device_train_batch_size=32, eval_strategy="no", save_strategy="no")
    recipe["backbone"]["config"]["num_hidden_layers"] = 2
    Path("sums.yaml").write_text(yaml.safe_dump(recipe))

    for command in commands(page):
        check_result(command, cli(*command, *["--max-steps", "2"] * ("--max-steps" in command)))
    exec(use, {})

    marked, plain = capsys.readouterr().out.splitlines()
    assert marked.startswith("<num>123456789012 +<num> 987654321098 =<num> ") and re.fullmatch(
        r"\d+ \+ \d+ = \d+", plain
    )
    assert json.loads(Path("runs/sums/results.json").read_text())["exact_match"] > 0.2  # a guess has 0.01
    cli(*commands("docs/serving.md")[1])
    assert cli("generate", "my-model", "12 + 34 =").out == cli("generate", "runs/sums", "12 + 34 =").out != "\n"


@pytest.mark.hub
def test_the_extending_pages_parts_are_trained():
    exec(script("docs/extending.md"), names := {"__name__": "page"})
    model, tokenizer = names["model"].train(), names["tokenizer"]
    ids = torch.tensor([tokenizer.encode("1 + 2 = 3")])
    output = model(ids, labels=ids)

    (output.loss + numvalue.losses.create("overshoot", tokenizer, shift=True)(output.logits, ids)).backward()

    assert model.num_magnitude.network.linear.weight.grad.any() and model.num_encoder.network.linear.weight.grad.any()


@pytest.mark.hub
def test_the_losses_pages_python_writes_the_expected_digit(capsys):
    names = {"__name__": "page"}

    exec("\n".join(blocks("docs/losses.md", "python")), names)

    assert f"\n12.5 + 7 = {round(names['values'][0, -5].item())}" in capsys.readouterr().out


@pytest.mark.hub
def test_the_scoring_pages_python_runs():
    names = {"__name__": "page"}

    shorter = script("docs/scoring.md").replace("* 20, window=128", "* 2, window=16")
    exec(shorter.replace('costs $"]', 'costs $"], samples=4'), names)

    assert names["result"]["bits_per_byte"] > 0 > max(names["scores"])


@pytest.mark.hub
def test_the_method_pages_python_gives_a_distribution_on_the_answers_scale():
    names = {}

    exec("\n".join(blocks("docs/method.md", "python")), names)

    assert 370_000 < names["found"].median < min(450_000, names["found"].quantile(0.95))


def write_cars():
    rows = [f"{power} bhp,{('Diesel', 'Petrol')[power % 2]},{100 * power}\n" for power in range(50, 200)]
    for name in ("cars.csv", "new-cars.csv", "sold-cars.csv"):
        Path(name).write_text("power,fuel,price\n" + "".join(rows))


def test_the_tables_pages_python_learns_the_prices():
    write_cars()
    names = {}

    exec(
        "\n".join(blocks("docs/tables.md", "python")).replace("Regressor()", "Regressor(n_models=1, max_steps=40)"),
        names,
    )

    assert (names["prices"] - names["new"]["price"]).abs().mean() < 1000
    assert all(names["low"] < names["high"])


def test_the_place_attention_pages_model_has_the_positions_and_places_of_its_table():
    page, names = "docs/place-attention.md", {}
    exec("\n".join(blocks(page, "python")), names)
    rows = {line.split()[1]: line.split()[3::2] for line in (ROOT / page).read_text().splitlines() if line[:2] == "| "}
    model, ids = names["model"], torch.tensor([names["tokenizer"].encode("305.2 + 17 =")])

    lengths = torch.tensor([[3] * 7 + [2] * 4])
    roles = DigitRoles.of(RoleReader(model.spellings).read(BackboneInputs(ids), lengths, None)[0])

    assert list(map(str, roles.place.tolist())) == rows["Place"]
    assert list(map(str, (torch.arange(11) - roles.merged).tolist())) == rows["Position"]


def test_the_lora_recipe_is_valid():
    (text,) = blocks("docs/lora.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).lora.r == 16


def test_the_example_study_is_valid():
    (text,) = blocks("docs/studies.md", "yaml")

    assert len(Study(**yaml.safe_load(text)).trials({})) == 9


def test_the_example_recipe_is_valid():
    text, _ = blocks("docs/recipes.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).training.arguments["learning_rate"] == 1e-4


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("numvalue ")]


# The results page's commands take hours. The others' are run above, in tests/shipping and in tests/calculator.
RUN_ELSEWHERE = ("results", "tutorial", "serving", "calculator")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and Path(page).stem not in RUN_ELSEWHERE],
)
def test_a_pages_commands_run_at_toy_size(page, cli, tiny_recipe):
    text = " ".join(map(" ".join, commands(page)))
    Path("my-study.yaml").write_text("".join(blocks("docs/studies.md", "yaml")))
    Path("text.yaml").write_text(blocks("docs/recipes.md", "yaml")[1])
    Path("my.yaml").write_text(yaml.safe_dump(tiny_recipe))
    for name in ("my.csv", "test.csv"):
        Path(name).write_text("prompt,completion\n" + "".join(f"{n} + 1 =, {n + 1}\n" for n in range(10)))
    Path("gsm8k-test.jsonl").write_text('{"question": "What is 1 + 1?", "answer": "It is 2. #### 2"}\n')
    for name, lines in (("corpus.txt", 200), ("other.txt", 40)):  # the second still fills several windows
        Path(name).write_text("".join(f"In {name}, crate {n} weighs {n * n} kg.\n" for n in range(lines)))
    write_cars()
    if "RUN" in text or "runs/nupa-quick" in text:
        overrides = {"data.nupa.tasks": "add,sub", "backbone.config.max_position_embeddings": 2048}
        run = numvalue.train(tiny_recipe, out="RUN", overrides=overrides)
        run.tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
        run.tokenizer.save_pretrained("RUN")
        shutil.copytree("RUN", "runs/nupa-quick")

    for command in commands(page):
        toy = TOY_SIZE.get(command[0], "").split()
        if "text.yaml" in command or "--resume" in command:
            toy = ["--max-steps", "2"]
        check_result(command, cli(*command, *toy))


def check_result(command, printed):
    """What a command printed agrees with what it saved, or with the function behind it."""
    if command[0] == "predict":
        assert "150 rows" in printed.err and len(numvalue.data.read_table(command[-1], ["prediction"])) == 150
    elif "runs/cars" in command:
        rmse = json.loads(Path("runs/cars/results.json").read_text())["methods"]["numvalue"]["rmse"]
        assert f"{rmse:,.0f}" in printed.out if command[0] == "fit" else "150" in printed.out
    elif "text.yaml" in command:
        assert f"{json.loads(Path('runs/text/results.json').read_text())['bits_per_byte']:.4f}" in printed.out
    elif "--perplexity" in command:
        model, tokenizer = numvalue.load(command[1])
        window = int(re.search(r"windows of (\d+)", printed.out)[1])
        bits = numvalue.perplexity(model, tokenizer, Path(command[-1]).read_text(), window=window)["bits_per_byte"]
        assert float(printed.out.split()[1]) == pytest.approx(bits, abs=1e-3)
    elif command[0] in ("train", "eval"):
        folder = Path(printed.err.split()[-1])
        rights = [json.loads(line)["exact_match"] for line in (folder / "predictions.jsonl").read_text().splitlines()]
        assert f"exact_match {sum(rights) / len(rights):.3f}" in printed.out and f"{len(rights)} items" in printed.out
        assert command[0] == "eval" or numvalue.load(folder)
        if command == ["train"]:  # its card shows a prompt that the model can answer
            assert "Directly return the answer" in (folder / "README.md").read_text()
    elif command[0] == "generate":
        assert printed.out == numvalue.complete(*numvalue.load(command[1]), command[2:3])[0].strip() + "\n"
    elif command[0] == "compare":
        page = Path(printed.err.split()[-1]).read_text(encoding="utf-8")
        assert printed.out.strip() in page and re.search(r"^\| GRU \|.* 0\.\d{3}", page, re.MULTILINE)
    elif command[0] == "inspect":
        assert {Path(line).read_bytes()[1:4] for line in printed.out.splitlines()} == {b"PNG"}
    else:
        assert f"Wrote {len(numvalue.data.read(command[command.index('--out') + 1]))} items" in printed.err


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("results/*/*.md"))]
)
def test_each_link_leads_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], name
