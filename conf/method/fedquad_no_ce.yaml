# FedQuad's quadruplet term alone, with no head.
name: fedquad_no_ce
beta: 0.5
m1: 1.0
m2: 0.5
distance: euclidean
terms:
  quadruplet:
    type: FedQuad
    weight: ${method.beta}
    m1: ${method.m1}
    m2: ${method.m2}
    distance: ${method.distance}
