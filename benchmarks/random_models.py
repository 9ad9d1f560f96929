"""Models of published shapes with random weights, and a tokenizer and rows for them. Nothing needs a download."""

import json
import random
import string

QWEN = {
    "vocab_size": 151_936,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "0.5B": QWEN | dict(zip(SIZES, (896, 4864, 24, 14))),
    "1.5B": QWEN | dict(zip(SIZES, (1536, 8960, 28, 12))),
    "tiny": QWEN | dict(zip(SIZES, (32, 64, 1, 4))) | {"vocab_size": 1024},
}
PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "<|im_start|>system\nBe brief.<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(shape, tokenizer_path, folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    settings = SHAPES[shape]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path) if tokenizer_path else _bytewise(settings["vocab_size"])
    torch.manual_seed(0)
    config = Qwen2Config(**settings, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_rows(count, path):
    """Random letters. At a token each, prompts are as long as GSM8K's are for SmolLM2."""
    rng = random.Random(0)

    def letters(about):
        return "".join(rng.choices(string.ascii_letters, k=rng.randint(about - 20, about + 20)))

    path.write_text("".join(json.dumps({"question": letters(52), "answer": letters(125)}) + "\n" for _ in range(count)))


def _bytewise(size):
    """Text is encoded byte by byte. The other ids decode to numbers, so that replies differ and so do their rewards."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    symbols = [*sorted(ByteLevel.alphabet()), PAD, START, END]
    symbols += map(str, range(len(symbols), size))
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    return Qwen2Tokenizer(
        vocabulary, [], eos_token=END, pad_token=PAD, extra_special_tokens=[START], chat_template=CHAT_TEMPLATE
    )
