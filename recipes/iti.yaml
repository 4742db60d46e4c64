# Inference-Time Intervention, the supervised baseline of the SteerFair paper.
model: HuggingFaceTB/SmolVLM-256M-Instruct
bias:
  kind: option_order
  fit: {path: "bundled:questions.csv", limit: 60}
edits:
  - method: iti
    alpha: [0.1, 0.5, 1]
    top_k: [10, 50]
