"""Tools that work on configs and runs without training them: verify, plan, doctor, plot and report."""
