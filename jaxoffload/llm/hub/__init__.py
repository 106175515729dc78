"""A model's files, as the Hugging Face hub and `transformers` have them."""
