# Head steering as in the SteerFair paper. The report shows the search over α and K.
model: HuggingFaceTB/SmolVLM-256M-Instruct
bias:
  kind: option_order
  fit: {path: "bundled:questions.csv", limit: 60}
edits:
  - method: steerfair
