"""Real models behind the scored operators. They are too small to judge well, so only the form is checked."""

import subprocess
import sys

import pytest

import tiny
from sapwood.curate import curate
from sapwood.errors import RunError

ROWS = [{"question": "A crate holds 400 pears. How many are in 3?", "answer": "1,200"}]


@pytest.fixture
def served(monkeypatch):
    command = [sys.executable, "-m", "sapwood", "serve", "model", tiny.REAL_MODEL, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Listening")).split()[-1]
            monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
            yield
        finally:
            server.kill()


def test_a_served_model_writes_a_recipe_and_scores_with_it(project, served):
    sentence = "Please compute difficulty scores for these math questions."
    report = curate(project.tasks(ROWS, None, dj_process_desc=sentence, agent_model_name=tiny.REAL_MODEL))
    assert "llm_difficulty_score_filter" in report.recipe
    assert 0.2 <= report.stats["llm_difficulty_score"].mean <= 1
    report = curate(
        project.tasks(ROWS, [{"llm_quality_score_filter": {"api_or_hf_model": tiny.REAL_MODEL, "min_score": 0}}])
    )
    assert 0.2 <= report.stats["llm_quality_score"].mean <= 1


def test_a_local_model_is_loaded_only_for_replies_that_the_cache_lacks(project, tiny_model, monkeypatch):
    parameters = {"api_or_hf_model": tiny_model, "is_hf_model": True, "sampling_params": {"max_tokens": 3}}
    config = project.tasks(ROWS, [{"llm_quality_score_filter": {**parameters, "try_num": 1}}])
    for _ in range(2):
        with pytest.raises(RunError, match="no usable reply in 1 tries: there is no JSON object"):
            curate(config)
        monkeypatch.setattr("sapwood.sampling.chat.LocalModel", None)
