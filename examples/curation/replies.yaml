process:
  - operators.py:brevity: {words: 10}
