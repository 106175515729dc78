# Adapters that teach a small model the island's answers. Run it from the repository's root:
#   python -m jaxoffload finetune --config examples/island_lora.yaml --output island
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/island.jsonl
lora_rank: 16
learning_rate: 1e-3
schedule: constant
epochs: 3
seq_len: 128
batch_size: 2
sample: ["What is the capital of Vellmora?"]
sample_tokens: 12
eval_every: 12
