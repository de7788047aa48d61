"""The metadata service: who is asking, and what Nova has for them."""
