# Keep the sums that need carrying and that the model does not always get right.
process:
  - operators.py:needs_carrying
  - pass_rate_filter: {samples: 4, max_score: 0.9}
