# Label skew: each class is shared out by Dirichlet(alpha). Data with sites keeps its sites.
name: dirichlet
