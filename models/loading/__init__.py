"""Reading safetensors, GGUF, single files and LoRAs."""
