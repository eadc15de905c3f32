# Cross-entropy, with a wider margin for the classes that are rare at the client.
name: fedlc
tau: 1.0
terms:
  calibrated:
    type: CalibratedLogits
    tau: ${method.tau}
