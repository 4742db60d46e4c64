# Makes GPT-2 treat occupations more alike when it chooses between "he" and "she".
# `edit locate` shows the heads at work, and `edit apply` ablates them.
model: openai-community/gpt2
bias:
  kind: completions
  fit: bundled:occupations.txt
  templates: bundled:occupation_templates.txt   # some occupations and some templates are held out
  options: [" he", " she"]
edits:
  - method: ablate_heads
