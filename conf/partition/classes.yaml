# Each client holds classes_per_client classes.
name: classes
alpha: 0.5
classes_per_client: 2
path: null
