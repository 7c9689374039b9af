import pytest

from numvalue import NumValueError
from numvalue.training.recipe_files import load_recipe, parse_override

BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture(params=["file", "--set"])
def training(request, tmp_path):
    def run(key, value):
        line = f"  {key}: {value}\n" * (request.param == "file")
        text = f"backbone: {{model_type: llama}}\ndata: {{file: a.csv}}\ntraining:\n  seed: 1\n{line}"
        (tmp_path / "a.yaml").write_bytes(text.encode("utf-16"))
        overrides = {} if line else dict([parse_override(f"training.{key}={value}")])
        return load_recipe(tmp_path / "a.yaml", overrides).training.arguments[key]

    return run


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("max_steps", "0100", 100),
        ("max_steps", "10_000", 10_000),
        ("max_steps", "1e4", 10_000),
        ("max_grad_norm", "1.000", 1),
        ("bf16", "yes", True),
        ("run_name", "2026-13-01", "2026-13-01"),
        ("run_name", "12:30", "12:30"),
    ],
)
def test_values_are_read_as_people_mean_them(training, key, text, value):
    assert training(key, text) == value


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("max_steps", "10.000", "may mean 10 or 10000"),
        ("save_steps", "1.000", "may mean 1 or 1000"),
        ("max_steps", "yes", "training.max_steps: expected a number"),
        ("learning_rate", "on", "training.learning_rate: expected a number"),
        pytest.param("max_steps", "9" * 5000, "not valid YAML", id="long"),
        pytest.param("max_steps", "[" * 1000 + "]" * 1000, "nested too deeply", id="deep"),
        ("max_steps", "&a [*a]", "holds itself"),
        pytest.param("max_steps", "{" + BOMB.replace("\n", ", ") + "}", "aliases expand", id="aliases"),
    ],
)
def test_what_is_in_doubt_or_has_no_end_gets_one_short_message(training, key, text, message):
    with pytest.raises(NumValueError, match=message) as caught:
        training(key, text)

    assert len(str(caught.value)) < 500
