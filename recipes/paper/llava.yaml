# SteerFair on LLaVA and ScienceQA, with the prompt and the grid of Adila et al. (2024). It needs a large GPU.
model: {name: llava-hf/llava-1.5-13b-hf, dtype: float16, device_map: auto}
bias:
  kind: option_order
  fit: {path: derek-thomas/ScienceQA, split: train, limit: 1200}   # 1,000 for the directions, 200 for the search
  test: {path: derek-thomas/ScienceQA, split: test}
  chat: false
  template: "A chat between a curious human and an artificial intelligence assistant. The assistant gives helpful,\
    \ detailed, and polite answers to the humans questions.\nHuman: {image}\n{context}{question}\n{options}\nAssistant:"
  opening: " Answer:"
edits:
  - method: steerfair
    top_k: [10, 30, 50, 100, 200, 500]   # searched with the nine values of α
guard: false   # the paper has none
