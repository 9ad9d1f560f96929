"""The benchmark's parts for a GPU, on a tiny random model. No speed is asserted."""

import importlib
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("against_trl")


@pytest.fixture
def folder(bench, tmp_path):
    bench.random_models.save_model("tiny", None, tmp_path)
    bench.random_models.save_rows(30, tmp_path / "rows.jsonl")
    return tmp_path


@pytest.mark.parametrize(
    ("shape", "published"), [("0.5B", 494_032_768), ("1.5B", 1_543_714_304), ("7B", 7_615_616_512)]
)
def test_the_shapes_have_as_many_weights_as_the_published_models(bench, shape, published):
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**bench.random_models.SHAPES[shape]))
    assert network.num_parameters() == published


@pytest.mark.parametrize(("shots", "about"), [(0, 90), (5, 1070)])
def test_made_up_prompts_are_as_long_as_the_real_ones(bench, folder, shots, about):
    chats = [row["prompt"] for row in bench.gsm8k_rows(folder / "rows.jsonl", shots, 24)]
    prompts = bench.Arithmetic(folder).tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert sum(map(len, prompts)) / 24 == pytest.approx(about, rel=0.05)


def test_useful_operations_are_those_that_torch_counts_with_shared_tokens_once(bench, folder):
    arithmetic, row = bench.Arithmetic(folder), tuple(range(50))
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        network(torch.tensor([row]), logits_to_keep=10)
    masked = arithmetic.per_key_seen * 50 * 49 / 2
    assert arithmetic.forward([row[:40]], 1, 10) == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
    assert arithmetic.forward([row[:40]] * 4, 1, 10) == arithmetic.forward([row[:40]], 1, 10)


@pytest.mark.parametrize("side", ["sapwood", "trl"])
def test_each_side_trains_every_token_of_a_random_model(bench, folder, side, monkeypatch):
    monkeypatch.setitem(bench.WORKLOADS, "plain", bench.Workload(0, new_tokens=3, real_judge=False, trl_micro_batch=32))
    flags = f"--side={side}", f"--model={folder}", f"--data={folder / 'rows.jsonl'}", "--steps=2"
    figures = bench.measure(bench.parse(["plain", *flags]))
    assert 90 < figures["trained_per_second"] * figures["step_seconds"] < 96.01
    assert figures["useful_tflops"] > 0


def test_the_peer_is_the_fastest_setting_that_runs(bench, monkeypatch, capsys):
    def child(command, **_):
        options = bench.parse(command[2:])
        if options.trl_generation == "vllm":
            return SimpleNamespace(stdout="", stderr="no kernel for this device")
        if (options.trl_micro_batch or 0) > 8:
            return SimpleNamespace(stdout="", stderr="torch.OutOfMemoryError: CUDA out of memory.")
        speed = {"generate": 100, "continuous": 200, None: 600}[options.trl_generation]
        figures = {"step_seconds": 600 / speed, "trained_per_second": speed, "useful_tflops": speed / 10}
        return SimpleNamespace(stdout=json.dumps(figures) + "\nshutting down\n", stderr="")

    monkeypatch.setattr(subprocess, "run", child)
    monkeypatch.setattr(bench, "find_spec", lambda _: True)
    assert bench.compare(bench.parse(["plain", "--peak-tflops=800"]), "a GPU")
    printed = capsys.readouterr()
    assert printed.out.splitlines()[2:] == [
        "| plain | sapwood | 1.00 | 600.00 | 60.00 | 7.5% |",
        "| plain | trl (generate, micro-batches of 8) | 6.00 | 100.00 | 10.00 | 1.2% |",
        "| plain | trl (continuous, micro-batches of 8) | 3.00 | 200.00 | 20.00 | 2.5% |",
        "| plain | ratio | 0.33x | 3.00x | 3.00x | |",
    ]
    assert "TRL did not run with vllm:\nno kernel for this device" in printed.err
