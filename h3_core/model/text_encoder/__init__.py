"""The text encoder, Qwen3-VL, with its tokenizer and its image inputs. It runs in the first worker."""
