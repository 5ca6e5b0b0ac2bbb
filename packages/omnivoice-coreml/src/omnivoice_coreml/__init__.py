"""OmniVoice, the masked-diffusion speech model, as a Core ML bundle."""
