import pytest


@pytest.fixture(scope="module", autouse=True)
def few_trees():
    """A target without noise would take all 2,000 rounds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("numvalue.tabular.classic._MOST_ROUNDS", 100)
        yield
