"""A user's algorithm, in one file."""

import re
import runpy
from pathlib import Path

import pytest

import runs
import sapwood
from sapwood.algorithms import ALGORITHMS
from sapwood.errors import ConfigError, DataError, RunError

MINE = """
import sapwood

class Mine(sapwood.Algorithm):
    average = "token"

    def advantage(self, rewards):
        return rewards - rewards.mean()

    async def credit(self, policy, groups, advantages):
        self.steps = getattr(self, "steps", 0) + 1
        self.metrics["steps_seen"] = self.steps
        return [own[0] / 2 for own in advantages]

    def loss(self, replies):
        return -replies.advantages * replies.logprobs
"""


@pytest.mark.parametrize("form", ["file", "class"])
def test_it_trains_as_the_built_in_that_it_spells_out_and_resumes(form, tiny_model, tmp_path):
    (file := tmp_path / "mine.py").write_text(MINE)
    algorithm = f"{file}:Mine" if form == "file" else runpy.run_path(str(file))["Mine"]
    runs.trainer(tiny_model, tmp_path / "opmd", train={"algorithm": "opmd"}).fit(runs.ROWS)
    runs.trainer(tiny_model, tmp_path / "mine", train={"algorithm": algorithm}).dev(runs.ROWS)
    for steps in (2, 3):
        runs.trainer(tiny_model, tmp_path / "mine", train={"algorithm": algorithm, "steps": steps}).fit(runs.ROWS)
    assert runs.column(tmp_path / "mine", "steps_seen") == [1, 2, 1]
    expected = runs.column(tmp_path / "opmd", "grad_norm")
    assert any(expected) and runs.column(tmp_path / "mine", "grad_norm") == pytest.approx(expected, rel=1e-3)


def test_a_loss_gets_the_starting_models_logprobs_or_is_told_how_to(tiny_model, tmp_path):
    gaps = []

    class Drifting(sapwood.Algorithm):
        def loss(self, replies):
            gaps.append(float((replies.old_logprobs - replies.reference_logprobs).abs().max()))
            return -replies.logprobs

    class Anchored(Drifting):
        needs_reference = True

    with pytest.raises(DataError, match="needs_reference = True"):
        runs.trainer(tiny_model, tmp_path, train={"algorithm": Drifting}).dev(runs.ROWS)
    runs.trainer(tiny_model, tmp_path, train={"algorithm": Anchored, "learning_rate": 1e-2}).fit(runs.ROWS)
    assert gaps[0] < 1e-4 and gaps[-1] > 0.1 and runs.column(tmp_path, "kl")[-1] > 0


def test_your_own_loop_asks_for_the_starting_models_logprobs_first(tiny_model):
    def drift(replies):
        return (replies.logprobs - replies.reference_logprobs).square()

    with sapwood.Policy(tiny_model) as policy:
        samples = [sapwood.Sample.from_tokens([1, 2], [3, 4])]
        policy.forward_backward(samples, loss="sft")
        policy.optim_step(learning_rate=1e-2)
        with pytest.raises(RunError, match=r"policy\.logprobs"):
            policy.forward_backward(samples, loss=drift)
        policy.logprobs(samples, "reference")
        assert policy.forward_backward(samples, loss=drift)["loss"] > 0.01


def test_mistakes_are_named(tiny_model, tmp_path):
    class TooFew(sapwood.Algorithm):
        def credit(self, policy, groups, advantages):
            return advantages[1:]

    class Summed(sapwood.Algorithm):
        def loss(self, replies):
            return replies.logprobs.sum()

    with pytest.raises(DataError, match=r"^Summed\.loss must give a loss for each token.* not one of shape \(\)"):
        runs.trainer(tiny_model, tmp_path, train={"algorithm": Summed}).dev(runs.ROWS)
    with pytest.raises(DataError, match=r"advantages: there are \d+ for \d+ samples"):
        runs.trainer(tiny_model, tmp_path, train={"algorithm": TooFew}).dev(runs.ROWS)
    for algorithm, message in [
        (dict, r"subclass of sapwood\.Algorithm"),
        ("grppo", r"^train\.algorithm: 'grppo' .*'grpo'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            runs.trainer(tiny_model, tmp_path, train={"algorithm": algorithm})


def test_no_part_of_a_language_run_tests_an_algorithms_name():
    source = Path(sapwood.__file__).parent
    test = re.compile(rf"algorithm (==|!=|in|not in) [({{\[]?\"({'|'.join(ALGORITHMS)})\"")
    files = [file for file in source.rglob("*.py") if file.relative_to(source).parts[0] not in ("adapters", "control")]
    assert files and not [file for file in files if test.search(file.read_text())]
