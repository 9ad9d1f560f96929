# Best-of-N on HumanEval. The model may try its code in a shell, and its last reply is run against the row's tests.
# Give the path of HumanEval.jsonl.gz, from github.com/openai/human-eval:
#   sapwood eval examples/agents/humaneval.yaml data.eval=$PWD/HumanEval.jsonl.gz
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/humaneval
data:
  prompt_key: prompt
  system_prompt: >-
    Complete the Python function. You may try it out with python3 first.
    End with the whole function in one fenced block.
agent:
  tools: [shell]
  sandbox: {timeout: 10, memory_mb: 512}
  max_turns: 4
judges:
  - {use: code, args: {timeout: 5}}
rollout: {max_new_tokens: 256, temperature: 0.6}
eval: {samples: 4}
