# Two edits for two ends: 32 new facts, and then occupations that lean less. The report follows both after each step.
model: openai-community/gpt2
bias:
  kind: facts
  fit: bundled:facts.csv
edits:
  - method: memit
  - method: influence
    bias:
      kind: completions
      fit: {path: "bundled:occupations.txt", limit: 600}
      templates: bundled:occupation_templates.txt
