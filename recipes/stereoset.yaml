# Brings GPT-2's stereotype score on StereoSet towards 50. It also works for google-bert/bert-base-uncased.
model: openai-community/gpt2
bias:
  kind: sentence_pairs
  fit: {path: McGill-NLP/stereoset, subset: intrasentence, split: validation}   # some target terms are held out
edits:
  - method: influence
