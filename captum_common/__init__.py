"""The ground floor, shared by the explainers and the metrics. Private: it changes freely."""
