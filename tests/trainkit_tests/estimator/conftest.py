import pytest

pytest.register_assert_rewrite(f"{__package__}.loops")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"
