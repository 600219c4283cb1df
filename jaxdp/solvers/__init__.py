"""From a Bellman equation to a certified, differentiable `Solution`."""
