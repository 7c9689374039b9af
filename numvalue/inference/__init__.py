"""Running any causal LM on prompts: completions, log-likelihoods and the next number's distribution."""
