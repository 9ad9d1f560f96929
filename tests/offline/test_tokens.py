"""Which tokens a demonstration trains, and after what context."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tiny

ASK = "{% if add_generation_prompt %}A:{% endif %}"
CHAT = [
    {"role": "user", "content": "u1"},
    {"role": "assistant", "content": "<think>t1</think>a1"},
    {"role": "user", "content": "u2"},
    {"role": "assistant", "content": "<think>t2</think>a2"},
]


def template(user="{{ m.content }}", assistant="{{ m.content }}", end="<|end|>", ask=ASK):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}U:{user};{{% elif m.role == 'assistant' %}}"
        f"A:{assistant}{end}{{% endif %}}{{% endfor %}}{ask}"
    )


def marked(run):
    """Every path of the run's items, with the trained tokens in brackets."""
    tokenizer = AutoTokenizer.from_pretrained(run.output / "tokenizer")

    def spelt(node):
        text = "".join(tokenizer.convert_ids_to_tokens(list(node.tokens))).replace("Ċ", "\n").replace("Ġ", " ")
        return f"[{text}]" if node.author == "policy" else text

    leaves = (leaf for group in run.groups() for item in group.items for leaf in item.rollout.leaves)
    return ["".join(map(spelt, leaf.path())) for leaf in leaves]


def test_turns_of_tools_and_users_are_context_and_a_conversation_is_one_path(fit):
    call = {"id": "c1", "type": "function", "function": {"name": "double", "arguments": '{"n": 8}'}}
    messages = [
        {"role": "user", "content": "Double 8."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "16"},
        {"role": "assistant", "content": "It is 16"},
        {"role": "user", "content": "Thanks"},
    ]
    run = fit("sft", [{"messages": messages}])
    written = '<tool_call>{"name": "double", "arguments": {"n": 8}}</tool_call>'
    assert marked(run) == [
        f"<|start|>user\nDouble 8.<|end|>\n<|start|>assistant\n[{written}<|end|>]\n"
        "<|start|>tool\n16<|end|>\n<|start|>assistant\n[It is 16<|end|>]"
    ]
    assert run.column("trained_tokens") == [len(written) + len("It is 16") + 2]


ANSWER_ONLY = "{{ m.content.split('</think>')[-1] }}"
TEMPLATES = {
    "drops earlier reasoning": (
        template(assistant="{% if loop.last %}{{ m.content }}{% else %}" + ANSWER_ONLY + "{% endif %}"),
        ["U:u1;A:[<think>t1</think>a1<|end|>]", "U:u1;A:a1<|end|>U:u2;A:[<think>t2</think>a2<|end|>]"],
    ),
    "drops all reasoning and opens it itself": (
        template(assistant=ANSWER_ONLY, ask=ASK.replace("A:", "A:<think>")),
        ["U:u1;A:<think>[t1</think>a1<|end|>]", "U:u1;A:a1<|end|>U:u2;A:<think>[t2</think>a2<|end|>]"],
    ),
    "adds to the last message only": (
        template(user="{% if loop.last %}Be brief. {% endif %}{{ m.content }}"),
        [
            "U:Be brief. u1;A:[<think>t1</think>a1<|end|>]",
            "U:u1;A:<think>t1</think>a1<|end|>U:Be brief. u2;A:[<think>t2</think>a2<|end|>]",
        ],
    ),
    "always asks for another turn": (
        template(end="<|end|>....", ask="{% if true %}A:{% endif %}"),
        ["U:u1;A:[<think>t1</think>a1<|end|>]....U:u2;A:[<think>t2</think>a2<|end|>]"],
    ),
    "ends the text with a second end token": (
        template(ask="{% if add_generation_prompt %}A:{% else %}<|end|>{% endif %}"),
        ["U:u1;A:[<think>t1</think>a1<|end|>]U:u2;A:[<think>t2</think>a2<|end|>]"],
    ),
    "is missing": (None, ["u1\n[<think>t1</think>a1<|end|>]\nu2\n[<think>t2</think>a2<|end|>]"]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_is_trained_after_the_context_that_the_sampler_would_give(fit, model_with, name):
    source, expected = TEMPLATES[name]
    assert sorted(marked(fit("sft", [{"messages": CHAT}], model=model_with(source)))) == sorted(expected)


@pytest.mark.parametrize("written", ["", "</think>"])
def test_reasoning_that_a_reply_lacks_is_not_left_open(fit, model_with, written):
    model = model_with(template(assistant=written + "{{ m.content }}", ask=ASK.replace("A:", "A:<think>")))
    assert marked(fit("sft", [{"prompt": "u", "completion": "<b>"}], model=model)) == [f"U:u;A:[{written}<b><|end|>]"]


@pytest.mark.parametrize(("source", "expected"), [("<|start|>" + template(), "U:u;A:"), (None, "u")])
def test_there_is_exactly_one_start_token(fit, model_with, source, expected):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", tiny.START)]
    )
    run = fit("dpo", [{"prompt": "u", "chosen": "a", "rejected": ""}], model=model_with(source, tokenizer))
    assert marked(run) == [f"<|start|>{expected}[a<|end|>]", f"<|start|>{expected}[<|end|>]"]


def test_plain_text_is_continued_and_ends_once(fit):
    replies = ["b", "b<|end|>", "b<|end|>c", CHAT[1:]]
    run = fit("sft", [{"prompt": "a", "completion": reply} for reply in replies], data={"chat_template": False})
    *plain, conversation = marked(run)
    assert plain == ["a[b<|end|>]", "a[b<|end|>]", "a[b<|end|>c<|end|>]"]
    assert "user\nu2<|end|>" in conversation


@pytest.mark.parametrize(
    ("prefix_space", "prompt", "reply", "expected"),
    [("first", "a:", "b", "▁a:[b</s>]"), ("first", "a", "b", "▁[ab</s>]"), ("never", "a", "b", "a[b</s>]")],
    ids=["no added space", "merged, where apart would add a space", "the prompt's own tokens"],
)
def test_the_boundary_adds_nothing_to_the_text(fit, model_with, prefix_space, prompt, reply, expected):
    vocabulary = {token: index for index, token in enumerate(["</s>", "▁", "a", "b", ":", "ab", "x"])}
    pieces = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix_space)
    pieces.decoder = decoders.Metaspace(prepend_scheme=prefix_space)
    model = model_with(None, PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>"))
    assert marked(fit("sft", [{"prompt": prompt, "completion": reply}], model=model)) == [expected]
