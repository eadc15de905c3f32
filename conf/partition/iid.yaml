# Shuffled and dealt out evenly.
name: iid
