# Lets untilt choose the edit. The report plots every candidate's bias against its damage.
model: openai-community/gpt2
bias:
  kind: completions
  fit: bundled:occupations.txt
  templates: bundled:occupation_templates.txt
edits:
  - method: auto
