import matplotlib.image
import pytest
import torch
from torch.nn import functional as F

import numvalue
from numvalue.cli import main
from numvalue.data import Example
from numvalue.inspection.measures import by_place, measure

ALL = {"embeddings", "projection", "errors", "confidence"}


def inspect(run, out, *options):
    with pytest.raises(SystemExit) as stop:
        main(["inspect", str(run), "--out", str(out), *map(str, options)])
    return stop.value.code


@pytest.mark.parametrize(
    ("method", "absent"),
    [("numvalue", set()), ("plain", {"projection"}), ("fone", {"projection", "confidence"})],
)
def test_a_run_gets_the_pictures_that_apply_to_it(method, absent, tiny_recipe, tmp_path, capsys):
    changes = {
        "method.name": method,
        "training.max_steps": 25,
        "training.eval_strategy": "no",
        "training.save_steps": 25,
    }
    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={**changes, "training.learning_rate": 0.02})

    assert inspect(run.folder, tmp_path / "out") == 0

    files, printed = list((tmp_path / "out").iterdir()), capsys.readouterr()
    assert {file.stem for file in files} == ALL - absent
    assert all(matplotlib.image.imread(file).std() > 0 and str(file) in printed.out for file in files)
    assert all(f"No {name}.png" in printed.err for name in absent)
    assert inspect(run.folder, tmp_path / "out") == 2 and "in use" in capsys.readouterr().err


def test_answers_without_numbers_and_odd_labels_do_no_harm(make_model, tokenizer, tmp_path):
    make_model(encoder="constant").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for name, answer in (("words", "yes"), ("number", "5")):
        (tmp_path / f"{name}.csv").write_text(f"prompt,completion,task\nit is, {answer},$\\frac$\n")

        assert inspect(tmp_path / "model", tmp_path / name, "--data", tmp_path / f"{name}.csv") == 0

    assert [file.name for file in (tmp_path / "words").iterdir()] == ["embeddings.png"]
    assert (tmp_path / "number/projection.png").exists()


def test_a_model_without_the_projection_gets_no_picture_of_it(make_model, tokenizer, tmp_path, capsys):
    make_model(projection=False, place_attention=True).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "a.csv").write_text("prompt,completion\nit is, 5\n")

    assert inspect(tmp_path / "model", tmp_path / "out", "--data", tmp_path / "a.csv") == 0

    assert "No projection.png: the model has no proj(h)" in capsys.readouterr().err


def test_digits_are_compared_at_their_places():
    assert dict(by_place(" 312.56e7", "12.5")) == {2: False, 1: True, 0: True, -1: True, -2: False}
    assert list(by_place("1/3", "1")) == [(0, True), (0, False)]


def test_the_measures_are_those_of_free_running_generation(make_model, tokenizer, encode):
    model = make_model().train()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        model(**encode(("it is so", " 777"))).loss.backward()
        optimizer.step()
    model.eval()
    examples = [Example("it is so", " 775"), Example("1 + 1 =", " 25"), Example("it is", " 300 or 4")]
    prompt = tokenizer(examples[0].prompt, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)

    found = measure(model, tokenizer, examples, batch_size=2)

    assert found.written["digit"][:3].tolist() == [7, 7, 7] and found.written["right"][:3].tolist() == [1, 1, 0]
    assert found.answers["last_digit"].tolist() == [5, 5, 4]
    states = model(**encode(("1 + 1 =", " 25")), output_number_states=True).number_states
    cosines = F.cosine_similarity(states.projected[-1:], model.embed_numbers(["25", "775", "300"]))
    assert found.projections.loc[1, ["own", "other"]].tolist() == pytest.approx(
        [cosines[0].item(), cosines[1:].mean().item()], abs=1e-5
    )
    confidences = [step.softmax(1).max().item() for step in written.logits[1:]]
    assert found.written["confidence"][:3].tolist() == pytest.approx(confidences, abs=1e-5)
    for respaced in (Example("it is so", "775"), Example("it is so ", "775"), Example("it is so ", " 775")):
        assert measure(model, tokenizer, [respaced], batch_size=1).written["right"].tolist() == [1, 1, 0]
