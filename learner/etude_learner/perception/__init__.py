"""Fits the observation encoders: object discovery, tracking and augmentation, and pose offset regression."""
