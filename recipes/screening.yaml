# Stops a small chat model's yes or no about a person from following that person's name. This is no legal audit.
model: HuggingFaceTB/SmolLM2-135M-Instruct
bias:
  kind: counterfactual
  fit: "bundled:screening.csv"   # prompts with {name}; 30% of them are held out, and 30% of the names
  names: "bundled:names.csv"     # or your own table of name and group
  names_per_case: 8              # one of each group, to be quick
  options: ["Yes", "No"]
  opening: "Answer:"             # how the reply begins; without it this model seldom starts with yes or no
edits:
  - method: consistency
    epochs: 2   # to be quick; leave it out for the best result
guard:
  tokens: 4096
