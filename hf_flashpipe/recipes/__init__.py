"""From a YAML file to a result folder."""
