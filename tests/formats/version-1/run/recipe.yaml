model:
  name: ./model
  dtype: auto
  device: auto
bias:
  kind: option_order
  labels: true
  chat: true
  fit:
    path: bundled:questions.csv
    limit: 12
    columns: {}
  test_share: 0.3
edits:
- method: consistency
  epochs: 1
  settling_epochs: 0
  questions_per_step: 8
  learning_rate: 0.03
  temperature: 0.3
- method: steerfair
  alpha: 1.0
  top_k: 2
  validation: 200
- method: ablate_heads
  heads:
  - '1.2'
  partial: true
  replacement: mean
guard:
  text:
    path: bundled:general.txt
    limit: null
    split: null
    subset: null
    columns: {}
  max_perplexity_increase: null
  max_accuracy_drop: null
  tokens: 8192
locate:
  replacement: mean
  verify: 24
  patching: true
  tracing: swap
seed: 0
