# Each client holds classes_per_client classes.
name: classes
