"""Text encoders and the tokenizer."""
