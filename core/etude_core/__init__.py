"""What Etude's processes share: specs, messages, episodes, stored models and the frozen encoders."""
