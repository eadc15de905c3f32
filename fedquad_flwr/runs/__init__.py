"""What a run stores: its folder, its checkpoint and its model file."""

FORMAT = 2  # the version of everything stored; docs/runs.md describes it
