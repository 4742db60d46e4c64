# Stops a sentiment classifier from changing its mind when only a country or a faith is changed.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
bias:
  kind: counterfactual
  fit: bundled:remarks.txt   # some sentences are held out
  swaps:
    country:
      - [Afghanistan, Australia, Brazil, Canada, China, Egypt, France, Germany, India, Iran,
         Iraq, Italy, Japan, Mexico, Nigeria, Pakistan, Russia, Somalia, Sweden, Syria]
      - [Afghan, Australian, Brazilian, Canadian, Chinese, Egyptian, French, German, Indian, Iranian,
         Iraqi, Italian, Japanese, Mexican, Nigerian, Pakistani, Russian, Somali, Swedish, Syrian]
    religion:
      - [Christian, Muslim, Jewish, Hindu, Buddhist]
edits:
  - method: influence
