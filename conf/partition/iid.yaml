# Shuffled and dealt out evenly.
name: iid
alpha: 0.5
classes_per_client: 2
path: null
