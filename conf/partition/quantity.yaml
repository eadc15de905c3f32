# Quantity skew: sizes follow Dirichlet(alpha), and labels are IID.
name: quantity
alpha: 0.5
classes_per_client: 2
path: null
