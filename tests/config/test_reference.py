from pathlib import Path

from sapwood.config.reference import reference


def test_the_page_is_current_and_explains_every_key():
    assert (Path(__file__).parents[2] / "docs" / "config.md").read_text() == reference(), "Run `make docs`."
    assert not [line for line in reference().splitlines() if line.endswith("|  |")]
