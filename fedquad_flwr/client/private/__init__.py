"""What clients compute under `privacy.epsilon`: sums in which each unit's part is clipped."""
