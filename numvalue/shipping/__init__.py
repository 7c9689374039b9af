"""From a trained model to its users: checkpoints that stand alone, and an endpoint."""
