# Head steering along SteerFair's directions, with strengths for each head, and a gate if general text needs one.
model: HuggingFaceTB/SmolVLM-256M-Instruct
bias:
  kind: option_order
  fit: {path: "bundled:questions.csv", limit: 60}
edits:
  - method: steerfair
