import pytest
import torch
from torch.testing import assert_close

import numvalue

ONE_PASS = {
    "method": {"name": "plain"},
    "backbone.attn_implementation": "eager",  # SDPA gets no mask for a batch without padding, which is a second graph
    "training.max_steps": 3,
    "training.eval_strategy": "no",
    "training.save_strategy": "no",
    "eval.per_length": 1,
}


@pytest.fixture
def train(tiny_recipe, tmp_path, monkeypatch):
    """A run's model. With a `backend` it is compiled by that, in place of the slow C++ one."""
    compile_ = torch.compile

    def run(backend=None, **overrides):
        monkeypatch.setattr(torch, "compile", lambda forward, **options: compile_(forward, backend=backend, **options))
        overrides = {**ONE_PASS, "training.torch_compile": backend is not None, **overrides}
        return numvalue.train(tiny_recipe, out=tmp_path / str(backend is None), overrides=overrides).model

    yield run
    torch.compiler.reset()


def no_compiler(graph, inputs):
    raise RuntimeError("No working C++ compiler found")


def test_all_blocks_and_batches_share_one_graph_and_reach_the_same_weights(train):
    graphs = []

    model = train(lambda graph, inputs: graphs.append(graph) or graph.forward)

    assert len(graphs) == 1 and model.config.num_hidden_layers > 1
    assert_close(model.state_dict(), train().state_dict())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("method", "reason"), [("plain", "No working C++ compiler"), ("numvalue", "share a cache")])
def test_a_run_that_cannot_be_compiled_says_so_once_and_goes_on(train, caplog, method, reason):
    train(no_compiler, method={"name": method})

    assert caplog.text.count("without torch_compile") == 1 and reason in caplog.text
