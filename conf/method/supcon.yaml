# The supervised contrastive loss, with no head.
name: supcon
temperature: 0.07
terms:
  supcon:
    type: SupCon
    temperature: ${method.temperature}
