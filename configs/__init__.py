"""The packaged configs, which `--config NAME` finds here."""
