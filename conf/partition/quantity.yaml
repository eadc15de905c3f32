# Quantity skew: sizes follow Dirichlet(alpha), and labels are IID.
name: quantity
