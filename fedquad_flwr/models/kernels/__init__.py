"""The paper's network computed faster: the same layers, rearranged for each device."""
