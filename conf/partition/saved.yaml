# A split that `fedquad partition` saved, at partition.path.
name: saved
alpha: 0.5
classes_per_client: 2
path: null
