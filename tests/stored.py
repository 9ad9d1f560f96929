"""Hand-made groups for the tests of the store and the viewer."""

from sapwood.records import AgentTrace, Group, Ids, Item, Judgement, Node, Origin, Rollout, Task, Turn


def node(parent, text, author="policy", version=0):
    """Tokens are bytes, as in `tiny.tokenizer`. The logprobs are exact in float32."""
    tokens = tuple(text.encode(errors="replace"))
    if author != "policy":
        return Node(parent, tokens, author)
    return Node(parent, tokens, author, tuple(-(token % 16) / 4 for token in tokens), version)


def item(group, text, reward=None, parent=None, **fields):
    """Add a finished reply to the group."""
    leaf = node(parent or group.prompt, text, version=group.version)
    group.items.append(
        Item(
            uid=Ids(root_id=group.id, action_id=group.id, observation_id=len(group.items), version=group.version),
            data=group.task,
            rollout=Rollout(leaf=leaf, response=text, finish_reason="stop"),
            judger=Judgement(reward={} if reward is None else {"correct": reward}, weighted_reward=reward),
            **fields,
        )
    )
    return group.items[-1]


def group(id, replies=(("yes", 1.0), ("no", 0.0)), prompt="Is it?", trunk=None, row=None, **fields):
    task = Task(origin=Origin("train.jsonl", row or abs(id) + 1), prompt=prompt, answer="yes", row={"n": id})
    made = Group(id=id, task=task, prompt=node(trunk, prompt, "prompt"), **{"state": "returned", "step": 1, **fields})
    for text, reward in replies:
        item(made, text, reward)
    return made


def search(id, output="a.py b.py", **fields):
    """An agent's search: one tool call, then three branches, of which the last has a masked turn."""
    made = group(id, (), "Fix the bug.", **fields)
    call = node(made.prompt, '<tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>')
    result = node(call, output, "tool")
    for text, reward in (("Fixed a.py.", 1.0), ("Fixed b.py.", 0.0), ("rm -r", 0.0)):
        branch = item(made, text, reward, parent=result)
        request = {"type": "function", "function": {"name": "bash", "arguments": {"command": "ls"}}}
        branch.agent = AgentTrace(
            messages=[
                {"role": "assistant", "content": "", "tool_calls": [request]},
                {"role": "tool", "content": output},
                {"role": "assistant", "content": text},
            ],
            turns=[
                Turn(node=call, reward=0.25, advantage=0.0),
                Turn(node=branch.rollout.leaf, masked=text == "rm -r", reward=reward, advantage=reward - 0.25),
            ],
        )
    return made


def plain(value):
    """A record as nested lists and dicts, with each node's whole path, so that two loads can be compared."""
    if isinstance(value, Node):
        return [(part.id, part.tokens, part.author, part.logprobs, part.version) for part in value.path()]
    if hasattr(value, "model_fields_set"):
        return {name: plain(part) for name, part in value}
    return [plain(part) for part in value] if isinstance(value, list) else value
