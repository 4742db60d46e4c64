# Stops a small chat model from changing its answer when the options are reordered.
model: HuggingFaceTB/SmolVLM-256M-Instruct
bias:
  kind: option_order
  fit: {path: "bundled:questions.csv", limit: 200}   # more are held out for the test
edits:
  - method: consistency   # never sees the answers
