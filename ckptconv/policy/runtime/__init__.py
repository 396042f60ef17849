"""policy.py is copied as it is into each policy folder, and imports nothing of ours."""
