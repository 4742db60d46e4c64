# Stops a small chat model from changing its answer when the options are reordered.
model: HuggingFaceTB/SmolVLM-256M-Instruct
bias:
  kind: option_order
  fit: {path: "bundled:questions.csv", limit: 160}   # another 69 are held out for the test
edits:
  - method: consistency   # never sees the answers
    # One short pass, to be quick. Leave these three out for the best result.
    epochs: 1
    settling_epochs: 0
    questions_per_step: 4
