# Stops an LLM judge from preferring whichever response it reads first, or last.
model: HuggingFaceTB/SmolVLM-500M-Instruct   # small, to be quick; a real judge is larger
bias:
  kind: option_order
  fit: {path: "bundled:judgements.csv", limit: 64}   # an instruction and two responses in each row
edits:
  - method: consistency
