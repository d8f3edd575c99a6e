"""Ways of reading (``Method``), and what is written once for all of them: perplexity, generation and answers."""
