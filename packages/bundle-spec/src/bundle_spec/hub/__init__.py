"""Bundles on the Hugging Face Hub. huggingface_hub is imported only when it is needed."""
