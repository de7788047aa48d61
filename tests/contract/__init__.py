"""One suite for each interface in `model`, run against every implementation of it."""
