"""Commas that may part values, which the grammar reads as those of one amount."""

import pytest

import numvalue
from numvalue.data.commas import warn_of_series

SERIES = {
    "Mean of [640,128,512]": "640128512",
    "Sort (120,480,360)": "120480360",
    "310,312.5,318,320.25": "310312.5 and 318320.25",
    "sizes [ 64,128 ]": "64128",
    "max(-12,480)": "12480",
    "the set {120,480}": "120480",
    "640,128,-512": "640128 and -512",
    "98,99,100,101": "98 and 99100101",
}
AMOUNTS = (
    "It cost $1,200, then $640,128,512.50 (or 1,234.5 more), a loss of (1,250) or (250,000) [1,000,000]. "
    r"So \boxed{640,128} (about 120,480 each), [1,200, 3,400], 4,5,6, 1.5,2.5, [1,2] and $5-$9."
)


@pytest.mark.parametrize(("text", "read_as"), SERIES.items())
def test_a_series_gets_a_warning(text, read_as, caplog):
    warn_of_series([("here", text)])

    assert f"is read as '{read_as}'" in caplog.text


def test_ordinary_amounts_get_none(caplog):
    warn_of_series([("here", AMOUNTS)])

    assert not caplog.text


def test_the_warning_comes_wherever_prompts_do(make_model, tokenizer, tmp_path, caplog, cli):
    model, prompt = make_model(), "Mean of [640,128,512]"
    (tmp_path / "a.csv").write_text(f'prompt,completion\n"{prompt}",no\n')
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")

    for ask in (
        lambda: numvalue.data.read("a.csv"),
        lambda: numvalue.complete(model, tokenizer, [prompt], max_new_tokens=1),
        lambda: numvalue.score(model, tokenizer, [prompt], [" no"]),
        lambda: numvalue.evaluate(model, tokenizer, [numvalue.data.Example(prompt, " no")], max_new_tokens=1),
    ):
        caplog.clear()
        ask()
        assert "640128512" in caplog.text
    assert "640128512" in cli("generate", "model", prompt, "--max-new-tokens", "1").err
