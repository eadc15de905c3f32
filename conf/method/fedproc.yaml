# A contrast against shared class prototypes, blended over the rounds into cross-entropy.
name: fedproc
temperature: 1.0
terms:
  prototypes:
    type: Prototypes
    temperature: ${method.temperature}
