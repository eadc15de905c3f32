"""The Strategy, the two apps and their launch: all that imports Flower or Ray."""
