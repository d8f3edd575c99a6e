# Adds MiniLM, which takes a minute or two on a CPU. With XQuAD's questions among WikiText-2's articles:
#
#   workbench run compare_retrievers.ipynb compared.ipynb -f parameters/compare_retrievers.yaml \
#       -p questions xquad.en.json -p source wikitext-2/test.raw.txt
encoder: sentence-transformers/all-MiniLM-L6-v2
seq_length: 160
train_steps: 400
