# Gives one of the bundled facts a new answer, with one rank-one update.
# `edit generate` on the run folder shows the answer before and after.
model: openai-community/gpt2
bias:
  kind: facts
  fit: {path: "bundled:facts.csv", limit: 1}
edits:
  - method: rome
seed: 3   # draws "The Prius is a product of the company"
