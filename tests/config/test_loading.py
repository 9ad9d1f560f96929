import pytest

from sapwood.config.code import load_code
from sapwood.config.load import load_config
from sapwood.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "job.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(load, encoding):
    config = load("model: m\r\ntrain:\r\n  learning_rate: 1e-5\r\nrollout: {stop: [no, é]}\r\n", encoding=encoding)
    assert (config.train.learning_rate, config.rollout.stop) == (1e-5, ["no", "é"])


def test_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "base").mkdir()
    config = load("model: base\noutput: out\ndata: {train: t.jsonl}\njudges: ['r.py:f']")
    assert (config.model, config.output) == (str(tmp_path / "base"), tmp_path / "out")
    assert (config.data.train, config.judges[0].use) == (str(tmp_path / "t.jsonl"), f"{tmp_path}/r.py:f")


def test_overrides_reach_sections_and_list_entries(load):
    config = load("judges: [{use: math}]", "train.steps=7", "judges.0.weight=0.5", "rollout.stop=[a, b]")
    assert (config.train.steps, config.judges[0].weight, config.rollout.stop) == (7, 0.5, ["a", "b"])


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("train: {learning_rat: 1}", (), "train: unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ("Model: m", (), "Did you mean 'model'?"),
        ("rollout: {group_size: 1}", (), "rollout.group_size: grpo compares"),
        ("rollout: {temperature: 0}", (), "rollout.temperature: Input should be greater than 0, not 0"),
        ("train: {learning_rate: .nan}", (), "train.learning_rate"),
        ("eval: {keep_best: true}", (), "set eval.every"),
        ("buffer: {max_staleness: 0}", ("synchronizer.sync_offset=1",), "buffer.max_staleness"),
        ("seed: 1\nseed: 2", (), "duplicate key"),
        ("train: [", (), "not valid YAML"),
        ("- 1", (), "expected settings"),
        ("seed: 1", ("steps",), "key.path=value"),
        ("seed: 1", ("seed.x=1",), "no section"),
        pytest.param("#" * 2**21, (), "bytes at most", id="too large"),
        pytest.param("a: " + "[" * 1000, (), "not valid YAML", id="too deep"),
    ],
)
def test_a_bad_config_names_the_place(load, text, overrides, message):
    with pytest.raises(ConfigError) as error:
        load(text, *overrides)
    assert message in str(error.value)


def test_problems_in_several_sections_are_listed_together(load):
    with pytest.raises(ConfigError) as error:
        load("train: {steps: -1}\nrollout: {top_p: 2}")
    assert len(error.value.problems) == 2


def test_the_users_code_is_loaded_or_its_fault_named(tmp_path):
    (tmp_path / "good.py").write_text("def brief(): return 3")
    (tmp_path / "bad.py").write_text("1 / 0")
    assert load_code(f"{tmp_path}/good.py:brief", "key")() == 3
    for reference, message in (
        ("good.py:breif", "Did you mean 'brief'"),
        ("bad.py:f", "ZeroDivision"),
        ("none.py:f", "none.py"),
    ):
        with pytest.raises(ConfigError, match=message):
            load_code(f"{tmp_path}/{reference}", "key")
