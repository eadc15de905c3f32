# As dirichlet, but data with sites is pooled first.
name: pooled
