"""Clients on `sapwood serve model` and on llama.cpp's server, with the same weights and precision.

Needs `pip install gguf`, and a `llama-server` that was built for this processor (`-DGGML_NATIVE=ON`). A portable build,
such as conda-forge's, may have only SSE3 kernels. The `system_info` line that this prints shows which it has.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import gguf
import httpx
import openai
import psutil
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_OPTIONS = "-fa on --cache-ram 0"
PROMPT_ROOM = 224
LEAST_QUESTIONS = 6
GGUF_TYPES = {"bf16": gguf.GGMLQuantizationType.BF16, "fp32": gguf.GGMLQuantizationType.F32}


def write_gguf(path: Path, precision: str) -> None:
    from safetensors.torch import load_file

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(MODEL, f"{name}.json")).read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in range(len(vocabulary))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        weight = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        kind = GGUF_TYPES[precision if weight.ndim == 2 else "fp32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def running(command: list[str], log: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}/v1", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            while server.poll() is None:
                with suppress(openai.APIError):
                    hello = [{"role": "user", "content": "What is the capital of France?"}]
                    reply = client.chat.completions.create(model="", messages=hello, temperature=0, max_tokens=8)
                    print(f"  warm-up: {reply.choices[0].message.content!r}")
                    break
                time.sleep(0.2)
            else:
                sys.exit(log.read_text()[-3000:])
            for kernels in re.findall("system_info.*", log.read_text()):
                print(f"  {kernels}")
            yield url, psutil.Process(server.pid)
        finally:
            server.kill()


async def load(url: str, questions: list[str], clients: int, tokens: int, stream: bool) -> str:
    """The clients start at the same moment, and each asks its share of the questions in turn."""
    # llama.cpp cuts the distribution by default.
    settings = {"model": "", "max_tokens": tokens, "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
    settings |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    waits, usages = [], []

    # The openai package would take a good part of the servers' cores to parse the chunks.
    async def ask(first: int) -> None:
        for seed in range(first, len(questions), clients):
            asked = time.perf_counter()
            body = {"messages": [{"role": "user", "content": questions[seed]}], "seed": seed, **settings}
            text = (await http.post(f"{url}/chat/completions", json=body)).raise_for_status().text
            usages.append(json.loads(text.split("\ndata: ")[-2] if stream else text)["usage"])
            waits.append(time.perf_counter() - asked)

    async with httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0)) as http:
        start = time.perf_counter()
        await asyncio.gather(*map(ask, range(clients)))
        seconds = time.perf_counter() - start
    read, written = (sum(usage[kind] for usage in usages) for kind in ("prompt_tokens", "completion_tokens"))
    return (
        f"{written / seconds:.0f} reply tokens/s ({read} read and {written} written in {seconds:.1f} s, "
        f"median wait {median(waits):.2f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the path of llama-server")
    parser.add_argument("questions", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--precision", choices=GGUF_TYPES, default="bf16")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--only", choices=["sapwood", "llama.cpp"])
    parser.add_argument("--llama-options", default=LLAMA_OPTIONS, help="by default: %(default)s")
    options = parser.parse_args()
    questions = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()]
    threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.gguf")
        if options.only != "sapwood":
            write_gguf(weights, options.precision)
        sapwood = [sys.executable, "-m", "sapwood", "serve", "model", MODEL, f"precision={options.precision}"]
        for clients in options.clients:
            context = clients * (PROMPT_ROOM + options.tokens)
            sizes = f"-t {threads} -np {clients} -c {context} --threads-http {clients + 4} {options.llama_options}"
            llama = [options.llama_server, "-m", str(weights), "--offline", "--no-ui", *sizes.split()]
            count = max(clients, LEAST_QUESTIONS)
            for name, command in {"sapwood": sapwood, "llama.cpp": llama}.items():
                if options.only not in (None, name):
                    continue
                print(f"{name}, {clients} at a time")
                with running(command, Path(scratch, "log")) as (url, server):
                    for stream in (False, True):  # With new questions each, so that no cache knows them.
                        asked, before = questions[stream * count :][:count], sum(server.cpu_times()[:2])
                        figures = asyncio.run(load(url, asked, clients, options.tokens, stream))
                        cpu = sum(server.cpu_times()[:2]) - before
                        print(f"  {'streamed' if stream else 'whole'}: {figures}, {cpu:.1f} s of CPU", flush=True)
                    print(f"  memory: {server.memory_info().rss / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
