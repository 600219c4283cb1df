"""The most reward within budgets, by generating the policies to mix."""
