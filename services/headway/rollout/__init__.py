"""The rollout service: leases in, groups of episodes out."""
