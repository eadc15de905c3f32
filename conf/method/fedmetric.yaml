# Our reading of FedMetric: class proxies on the unit sphere, which pull and push unequally.
name: fedmetric
margin: 0.0
terms:
  proxies:
    type: SphereProxies
    margin: ${method.margin}
