"""What a classifier relies on: maps raise suspects, and interventions confirm them."""
