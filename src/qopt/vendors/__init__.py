"""One package for each vendor, behind `vendor.Vendor`. A target names its own in target.toml."""
