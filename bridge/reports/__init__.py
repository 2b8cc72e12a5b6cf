"""Plans, summaries and reports: frozen values that render in a terminal, in a notebook and as JSON."""
