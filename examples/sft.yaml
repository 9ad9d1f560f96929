# SFT on conversations: only the assistant's turns are trained. The rows are made up, and far too few for more than a trial.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../runs/sft
data:
  train:
    - messages:
        - {role: user, content: "Put 'the tall tree' in capitals."}
        - {role: assistant, content: "THE TALL TREE"}
        - {role: user, content: "Now only its last word."}
        - {role: assistant, content: "TREE"}
    - messages:
        - {role: user, content: "Put 'a green leaf' in capitals."}
        - {role: assistant, content: "A GREEN LEAF"}
    - messages:
        - {role: user, content: "Put 'roots and bark' in capitals."}
        - {role: assistant, content: "ROOTS AND BARK"}
        - {role: user, content: "Now only its first word."}
        - {role: assistant, content: "ROOTS"}
    - messages:
        - {role: user, content: "Put 'one small seed' in capitals."}
        - {role: assistant, content: "ONE SMALL SEED"}
  eval:
    - messages:
        - {role: user, content: "Put 'the old branch' in capitals."}
        - {role: assistant, content: "THE OLD BRANCH"}
train: {algorithm: sft, epochs: 3, prompts_per_step: 2, learning_rate: 5e-5}
eval: {every: 2}
