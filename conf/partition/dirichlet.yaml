# Label skew: each class is shared out by Dirichlet(alpha). Data with sites keeps its sites.
name: dirichlet
alpha: 0.5
classes_per_client: 2
path: null
