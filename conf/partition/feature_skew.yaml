# The same classes everywhere, but each client has a camera of its own.
name: iid
feature_skew: 0.5
