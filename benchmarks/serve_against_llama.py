"""64 clients at once on `sapwood serve model` and on llama.cpp's server, with the same weights and precision.

Needs `pip install gguf`, and llama.cpp (`micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'`).
"""

import argparse
import asyncio
import json
import os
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
import openai
import psutil
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
def running(command: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], **quiet) as server:
        try:
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            while server.poll() is None:
                with suppress(openai.APIError):
                    hello = [{"role": "user", "content": "What is the capital of France?"}]
                    reply = client.chat.completions.create(model="", messages=hello, temperature=0, max_tokens=8)
                    print(f"  warm-up: {reply.choices[0].message.content!r}")
                    break
                time.sleep(0.2)
            yield url, psutil.Process(server.pid)
        finally:
            server.kill()


async def load(url: str, questions: list[str], tokens: int, stream: bool) -> str:
    """Every client asks one question, all at the same moment."""
    # llama.cpp cuts the distribution by default.
    settings = {"model": "", "max_tokens": tokens, "temperature": 1, "top_p": 1, "extra_body": {"top_k": 0, "min_p": 0}}

    async def ask(seed: int, question: str) -> tuple[float, openai.types.CompletionUsage]:
        asked = {"messages": [{"role": "user", "content": question}], "seed": seed, **settings}
        if stream:
            chunks = await client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked)
            reply = [chunk async for chunk in chunks][-1]
        else:
            reply = await client.chat.completions.create(**asked)
        return time.perf_counter() - start, reply.usage

    async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        start = time.perf_counter()
        times, usages = zip(*await asyncio.gather(*map(ask, range(len(questions)), questions)))
    read, written = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
    return (
        f"{written / max(times):.0f} reply tokens/s ({read} read and {written} written in {max(times):.1f} s, "
        f"median wait {median(times):.1f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the path of llama-server")
    parser.add_argument("questions", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--precision", choices=GGUF_TYPES, default="fp32")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--only", choices=["sapwood", "llama.cpp"])
    options = parser.parse_args()
    questions = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()]
    clients, threads = options.clients, os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(weights := Path(scratch, "model.gguf"), options.precision)
        llama = f"--offline --no-ui -fa on -t {threads} -np {clients} -c {clients * 512} --threads-http {clients + 4}"
        commands = {
            "sapwood": [sys.executable, "-m", "sapwood", "serve", "model", MODEL, f"precision={options.precision}"],
            "llama.cpp": [options.llama_server, "-m", str(weights), *llama.split()],
        }
        for name in [options.only] if options.only else commands:
            print(name)
            with running(commands[name]) as (url, server):
                for stream in (False, True):  # With new questions each, so that no cache knows them.
                    figures = asyncio.run(load(url, questions[stream * clients :][:clients], options.tokens, stream))
                    print(f"  {'streamed' if stream else 'whole'}: {figures}", flush=True)
                print(f"  memory: {server.memory_info().rss / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
