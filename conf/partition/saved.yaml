# A split that `fedquad partition` saved, at partition.path.
name: saved
