# As dirichlet, but data with sites is pooled first.
name: pooled
alpha: 0.5
classes_per_client: 2
path: null
