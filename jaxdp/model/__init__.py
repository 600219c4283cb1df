"""The MDP, the kinds of transitions, and the checks on them."""
